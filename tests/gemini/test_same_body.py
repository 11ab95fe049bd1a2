"""For the same arguments, `infer` sends the body that the bare SDK sends."""

import collections
import dataclasses
import datetime
import enum
import io
import json
import random
from decimal import Decimal
from fractions import Fraction
from typing import Literal

import numpy as np
import pytest
from google import genai
from google.genai import types
from PIL import Image
from pydantic import BaseModel, Field

from tests.fleets import ROOMY
from tokenpace.standin.fields import check_fields
from tokenpace.tasks import InvalidRequest
from tokenpace.tasks.arguments import as_json_data
from tokenpace.tasks.bulk import Job
from tokenpace.tasks.bulk.source import Source

SEEDS = 120
MOMENT = datetime.datetime(2027, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
LARGE = random.Random(0).randbytes(70_001)


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Stars(enum.IntEnum):
    ONE = 1


class Place(BaseModel):
    town: str
    floor: int = 0


class Ticket(BaseModel):
    why: str
    kind: Literal["ticket"]
    place: Place = Field(description="where")
    mood: Mood | None = None
    second: Place | None = None
    sizes: list[float | str] = Field(min_length=1)


class Ordered(Place):
    @classmethod
    def model_json_schema(cls, *args, **options):
        return super().model_json_schema(*args, **options) | {"propertyOrdering": ["floor", "town"]}


class Tree(BaseModel):
    children: list["Tree"]


class Event(BaseModel):
    at: datetime.datetime
    note: str | None = None


@dataclasses.dataclass
class Point:
    y: float
    x: float


def search(query: Place, limit: int = 5, tag: str | None = None) -> str:
    """Search.

    Everywhere.
    """


def locate(name: str, point: tuple[float, float], level: Literal[1, 2]) -> dict[str, int]: ...


def now(): ...


def picture(rng, folder):
    image = Image.frombytes("RGB", (8, 8), rng.randbytes(192))
    image.save(path := folder / "a.jpg", quality=97)
    return rng.choice([lambda: image, lambda: Image.open(path), lambda: Image.open(io.BytesIO(path.read_bytes()))])()


def value(rng, depth=0):
    simple = [1, 0.5, None, True, "é", MOMENT, b"\xff\xfe", np.float64(0.25), (1, 2), [], Event(at=MOMENT), Point(1, 2)]
    if depth > 1 or rng.random() < 0.7:
        return rng.choice(simple)
    return {name: value(rng, depth + 1) for name in rng.sample(["snake_case", "camelCase", "data", "text", 7], 2)}


def part(rng, folder):
    data = rng.choice([b"\xfb\xff\xfe", LARGE])
    return rng.choice(
        [
            lambda: "Grüße",
            lambda: {"text": "a", "thought_signature": b"\xfb\xff"},
            lambda: types.Part(text="b", thought=True),
            lambda: types.Part.from_bytes(data=data, mime_type="audio/mp3", media_resolution="MEDIA_RESOLUTION_LOW"),
            lambda: {"inlineData": {"data": data, "mimeType": "image/png"}},
            lambda: types.Part.from_uri(file_uri="gs://b/v.mp4", mime_type="video/mp4"),
            lambda: types.File(name="files/a", uri="gs://b/a.pdf", mime_type="application/pdf", create_time=MOMENT),
            lambda: {"uri": "gs://b/a.pdf", "mime_type": "application/pdf"},
            lambda: picture(rng, folder),
            lambda: types.Part.from_function_call(name="f", args={"a_b": value(rng)}),
            lambda: types.Part.from_function_response(name="f", response={"a_b": value(rng), "c": value(rng)}),
            lambda: {"function_response": {"name": "f", "response": {"output": value(rng)}}},
        ]
    )()


def contents(rng, folder):
    def parts():
        return [part(rng, folder) for _ in range(rng.randint(1, 3))]

    turns = [
        lambda: types.UserContent(parts=["one", types.Part(text="two")]),
        lambda: {"role": "model", "parts": [{"text": "three"}]},
        lambda: types.Content(role="user", parts=[types.Part.from_bytes(data=LARGE, mime_type="image/png")]),
        lambda: part(rng, folder),
    ]
    forms = [lambda: part(rng, folder), parts, lambda: [rng.choice(turns)() for _ in range(3)], lambda: b"bytes"]
    return rng.choices(forms, [2, 4, 4, 1])[0]()


def config(rng):
    tools = [search, locate, now, {"google_search": {}}, types.Tool(code_execution=types.ToolCodeExecution())]
    tools.append({"function_declarations": [{"name": "g", "parameters_json_schema": Place.model_json_schema()}]})
    tools.append({"google_search": {"time_range_filter": {"start_time": MOMENT, "end_time": MOMENT}}})
    schemas = [Ticket, Ordered, Tree, Mood, Stars, Point, list[Place], list[int], Place | Point, str]
    schemas += [Ticket.model_json_schema(), types.Schema(type="ARRAY", items=types.Schema(type="STRING"), max_items=3)]
    choices = {
        "temperature": [0, np.float32(0.5), Decimal("0.25")],
        "max_output_tokens": [np.int64(100), 1_048_576],
        "stop_sequences": [["a", "b"], ("a",), {"a"}],
        "system_instruction": ["Be brief", "", ["a", "b"], types.Part(text="a"), {"parts": [{"text": "a"}]}],
        "thinking_config": [{"thinkingLevel": "low"}, types.ThinkingConfig(thinking_budget=0)],
        "safety_settings": [[{"category": types.HarmCategory.HARM_CATEGORY_HARASSMENT, "threshold": "OFF"}]],
        "tools": [rng.sample(tools, rng.randint(1, 4))],
        "tool_config": [{"function_calling_config": {"mode": "ANY"}}],
        "labels": [{"team_name": "a"}],
        "speech_config": ["Kore"],
        "cached_content": ["cachedContents/a"],
        "http_options": [{"extra_body": {"generationConfig": {"seed": 7}}, "headers": {"x-own": "1"}}],
    }
    fields = {name: rng.choice(choices[name]) for name in rng.sample(sorted(choices), rng.randint(0, 5))}
    if rng.random() < 0.5:
        schema = rng.choices(
            [{"response_schema": rng.choice(schemas)}, {"response_json_schema": {"type": "array"}}], [5, 1]
        )
        fields |= {"response_mime_type": "application/json", **schema[0]}
    fields["automatic_function_calling"] = {"disable": True}
    return types.GenerateContentConfig(**fields) if rng.random() < 0.4 else fields


@pytest.mark.parametrize("backend", ["developer", "vertex"])
def test_seeded_requests(local, provider, tmp_path, backend):
    app, compared = local(gemini={"backend": backend}), 0
    with genai.Client(enterprise=backend == "vertex", http_options={"base_url": provider.url}) as sdk:
        for seed in range(SEEDS):

            def arguments(seed=seed):
                return {"contents": contents(rng := random.Random(seed), tmp_path), "config": config(rng)}

            try:
                sdk.models.generate_content(model="m", **arguments())
            except (ValueError, TypeError):
                continue
            # As over the broker.
            args, kwargs = json.loads(json.dumps(as_json_data((), arguments(), app.settings)))
            app.infer(*args, **kwargs)
            (_, theirs), (_, ours) = provider.seen[-2:]
            assert ours == theirs, f"seed {seed}"
            # The order of a schema's properties is part of its meaning.
            assert json.dumps(ours.get("generationConfig")) == json.dumps(theirs.get("generationConfig")), (
                f"seed {seed}"
            )
            check_fields(ours, "Request", backend)
            compared += 1
    assert compared > 0.8 * SEEDS


@pytest.mark.parametrize("backend", ["developer", "vertex"])
def test_unusual_requests(local, provider, backend):
    def requests():
        as_json = {"response_mime_type": "application/json"}
        yield collections.deque(["a", "b"], maxlen=9), None
        yield (text for text in "ab"), None
        yield "a", {"tools": {"now": now}.values(), "automatic_function_calling": {"disable": True}}
        yield "a", {"tools": [{"url_context": types.UrlContext}]}
        yield "a", {"response_schema": Literal["b", "a"], **as_json}
        response = {"upload": types.File(name="files/a"), "share": Fraction(1, 2)}
        yield types.Part.from_function_response(name="f", response=response), None
        yield {"file_data": {"file_uri": "u", "mime_type": "video/mp4"}, "video_metadata": {"fps": 1e308}}, None

    app = local(gemini={"backend": backend})
    with genai.Client(enterprise=backend == "vertex", http_options={"base_url": provider.url}) as sdk:
        for theirs, ours in zip(requests(), requests(), strict=True):
            sdk.models.generate_content(model="m", contents=theirs[0], config=theirs[1])
            app.infer(ours[0], config=ours[1])
            assert provider.seen[-1][1] == provider.seen[-2][1]


def test_a_number_that_python_cannot_write(local):
    with pytest.raises(InvalidRequest, match="too many digits"):
        local().infer.delay({"function_response": {"name": "f", "response": {"n": 10**5000}}})


def test_the_sdks_names_for_a_model_serve_in_a_signature_and_a_bulk_run(local, tmp_path):
    app, path = local(), tmp_path / "in.jsonl"
    path.write_text('{"prompt": "a"}\n')
    assert app.infer.s("a", model="models/m")()["model"] == "m"
    assert Source(Job(path, tmp_path / "out.jsonl", model="google/m"), app.settings).model == "m"


def test_what_the_sdk_cannot_send_but_json_can_hold(local, provider):
    class Grid(BaseModel):
        corner: tuple[int, int]
        cells: dict[str, int]

    response = {"day": MOMENT.date(), "count": np.int64(3), "row": np.arange(2), "sum": Decimal("1.10")}
    local().infer({"function_response": {"name": "f", "response": response}}, config={"response_schema": Grid})
    [(_, body)] = provider.seen
    sent = body["contents"][0]["parts"][0]["functionResponse"]["response"]
    assert sent == {"day": "2027-01-02", "count": 3, "row": [0, 1], "sum": "1.10"}
    assert body["generationConfig"]["responseJsonSchema"] == Grid.model_json_schema()


@pytest.mark.parametrize("backend", ["developer", "vertex"])
def test_what_is_counted_is_what_is_sent(local, provider, backend):
    options = {"response_schema": Ticket, "tools": [search], "system_instruction": "Be brief"}
    app = local(models={"m": ROOMY | {"count": "api"}}, gemini={"backend": backend})
    app.infer(["a", types.Part.from_bytes(data=LARGE, mime_type="image/png")], config=options)
    [counted], [(_, body)] = provider.counted, provider.seen
    assert counted == (body if backend == "vertex" else {"generateContentRequest": {"model": "models/m", **body}})

import io
import struct
import wave

import pytest
from google.genai import types
from PIL import Image
from pypdf import PdfWriter

from tokenpace.calls.bounds import largest_input, shown_input
from tokenpace.config.endpoint import Endpoint
from tokenpace.gemini.protocols.requests.sizing import request_features
from tokenpace.gemini.sdk.convert import to_wire
from tokenpace.limiter.estimators import InputEstimate

NEW, OLD = "gemini-3.5-flash-lite", "gemini-2.5-flash-lite"


def features(*parts, model=NEW, **config):
    content = types.Content(role="user", parts=list(parts)).model_dump(mode="json", exclude_none=True)
    options = types.GenerateContentConfig(**config).model_dump(mode="json", exclude_none=True)
    return request_features(to_wire(Endpoint(), model, [content], options), None)


def inline(data, mime_type, **fields):
    return types.Part(inline_data=types.Blob(data=data, mime_type=mime_type), **fields)


def png(width, height):
    Image.new("L", (width, height)).save(file := io.BytesIO(), "PNG")
    return inline(file.getvalue(), "image/png")


def pdf(pages, attached=b""):
    writer = PdfWriter()
    writer.add_attachment("a", attached)
    for _ in range(pages):
        writer.add_blank_page(100, 100)
    writer.write(file := io.BytesIO())
    return inline(file.getvalue(), "application/pdf")


def wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000 * seconds))
    return inline(file.getvalue(), "audio/wav")


def mp4(seconds, **video):
    def box(name, body):
        return struct.pack(">I4s", 8 + len(body), name) + body

    header = box(b"mvhd", struct.pack(">5I", 0, 0, 0, 1000, 1000 * seconds) + bytes(80))
    data = box(b"ftyp", b"isom\0\0\2\0isommp41") + box(b"moov", header)
    return inline(data, "video/mp4", video_metadata=types.VideoMetadata(**video))


@pytest.mark.parametrize(
    ("part", "options", "tokens"),
    [
        (png(10, 10), {}, 1120),
        (png(10, 10), {"media_resolution": "MEDIA_RESOLUTION_LOW"}, 280),
        (inline(b"heic", "image/heic", media_resolution={"level": "MEDIA_RESOLUTION_ULTRA_HIGH"}), {}, 2240),
        (png(300, 300), {"model": OLD}, 258),
        (png(1600, 700), {"model": OLD}, 3 * 258),
        (pdf(3), {}, 3 * 560),
        (pdf(3), {"model": OLD}, 3 * 258),
        (wav(4), {}, 100),
        (wav(4), {"model": OLD}, 128),
        (mp4(10), {}, 10 * (70 + 25)),
        (mp4(10, start_offset="2s", end_offset="6s", fps=2), {}, 4 * (140 + 25)),
    ],
)
def test_media_by_the_published_rules(part, options, tokens):
    found = features(part, **options)
    assert (found.media_tokens, found.chars, found.unsized) == (tokens, 0, False)


@pytest.mark.parametrize(
    "part",
    [
        types.Part.from_uri(file_uri="gs://bucket/report.pdf", mime_type="application/pdf"),
        types.Part(file_data=types.FileData(file_uri="files/abc")),
        inline(b"%PDF-1.7 cut short", "application/pdf"),
        inline(b"not sound", "audio/mpeg"),
        inline(b"", "video/webm"),
    ],
)
def test_a_uri_or_unreadable_media_is_unsized(part, caplog):
    found = features(part)
    assert found.unsized
    assert found.media_tokens > 0
    assert not caplog.records


def test_every_kind_of_text_in_a_request_counts():
    long = "word " * 200
    found = features(
        types.Part(text=long),
        inline(long.encode(), "text/csv"),
        types.Part.from_function_call(name="find", args={"query": long}),
        types.Part.from_function_response(name="find", response={"result": long}),
        system_instruction=long,
        tools=[types.Tool(function_declarations=[types.FunctionDeclaration(name="find", description=long)])],
        response_json_schema={"type": "string", "description": long},
    )
    assert 5000 < found.chars < 5100
    assert [size // 100 for size in found.structure[:2]] == [10, 10]
    assert (found.structure.calls, found.has_extras) == (2, False)


def test_a_definition_is_measured_at_each_reference_to_it():
    def size(uses):
        properties = {str(n): {"$ref": "#/$defs/A"} for n in range(uses)}
        schema = {"$defs": {"A": {"description": "x" * 1000}}, "properties": properties}
        return features(types.Part(text="x"), response_json_schema=schema).structure.schema_bytes

    assert (size(1) // 1000, size(5) // 1000) == (1, 5)


def test_an_image_by_uri_has_a_known_size_where_the_rules_give_one():
    image = types.Part.from_uri(file_uri="gs://bucket/cat.png", mime_type="image/png")
    assert [features(image, model=model).unsized for model in (NEW, OLD)] == [False, True]


@pytest.mark.parametrize(
    ("model", "files", "config", "allowances"),
    [
        (NEW, 0, None, 0),
        (NEW, 1, None, 1),
        (NEW, 4, None, 4),
        (NEW, 2, {"cached_content": "cachedContents/a"}, 3),
        (NEW, 6, None, None),
        ("unlisted", 6, None, 6),
    ],
)
def test_each_file_of_unknown_size_has_an_allowance_within_the_context_window(model, files, config, allowances):
    remote = [{"file_data": {"file_uri": f"gs://b/{n}.pdf", "mime_type": "application/pdf"}} for n in range(files)]
    request, estimate = to_wire(Endpoint(), model, ["Compare", *remote], config), InputEstimate(100, 150, False)
    found = request_features(request, None)
    expected = 1_048_576 if allowances is None else shown_input(found, estimate) + allowances * 200_000
    assert largest_input(request.model, found, estimate) == expected


def test_a_signature_is_open_until_the_user_speaks_again():
    call = {"role": "model", "parts": [{"function_call": {"name": "f"}, "thought_signature": "c2ln" * 10}]}
    loop = ["Go", call, {"role": "user", "parts": [{"function_response": {"name": "f", "response": {}}}]}]
    found = [request_features(to_wire(Endpoint(), NEW, turns, None), None) for turns in (loop, [*loop, "More", call])]
    assert [(f.structure.open_signature_bytes, f.structure.past_signature_bytes) for f in found] == [(40, 0), (40, 40)]


def test_a_continuation_stands_for_hidden_input():
    assert features(types.Part(text="Go on"), continuation_token=b"token").hidden


def test_a_system_instruction_may_be_a_content_and_a_cache_is_named():
    found = features(
        system_instruction=types.Content(parts=[types.Part(text="Be brief")]), cached_content="cachedContents/a"
    )
    assert (found.chars, found.cache) == (8, "cachedContents/a")


def test_a_signature_after_a_search_is_not_counted():
    turn = {"role": "model", "parts": [{"text": "Found", "thought_signature": "c2ln" * 12_500}]}
    request = to_wire(Endpoint(), NEW, ["Look", turn], {"tools": [{"google_search": {}}]})
    assert request_features(request, None).structure.open_signature_bytes == 0

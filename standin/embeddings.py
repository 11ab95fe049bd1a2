"""Embeddings: the three forms of request, and a vector that is a function of its input alone."""

import hashlib
from collections import Counter
from dataclasses import dataclass

from tokenpace.standin.errors import Json, invalid
from tokenpace.standin.log import Arrival
from tokenpace.standin.options import Options
from tokenpace.standin.request import camel, count_part, directives

_MOST_INPUTS = {"developer": 100, "vertex": 250}
_MOST_VERTEX_TOKENS = 20_000


def vector_for(text: str, dimensions: int = Options().dimensions) -> list[float]:
    """`text` is the input's text parts, joined by line breaks."""
    digest = hashlib.shake_256(text.encode(errors="replace")).digest(dimensions)
    return [(byte - 128) / 128 for byte in digest]


@dataclass(frozen=True)
class Embedded:
    prompt: str
    tokens: Counter[str]
    body: Json


def embed(body: Json, method: str, arrival: Arrival, options: Options) -> Embedded:
    if method == "predict":
        shared = body.get("parameters", {})
        entries = [{"content": {"parts": [{"text": each["content"]}]}, **shared} for each in body["instances"]]
    else:
        entries = body["requests"] if method == "batchEmbedContents" else [body]
    if not 0 < len(entries) <= (most := _MOST_INPUTS[arrival.backend]):
        raise invalid(f"* BatchEmbedContentsRequest.requests: at most {most} requests can be in one batch")
    longest = 2048 if arrival.model.endswith("001") else 8192
    texts, tokens = [], Counter[str]()
    embeddings: list[Json] = []
    for entry in map(camel, entries):
        config, parts = entry | camel(entry.get("embedContentConfig", {})), list(map(camel, entry["content"]["parts"]))
        if not parts or any(part.get("text") == "" for part in parts):
            raise invalid("* EmbedContentRequest.content contains an empty Part.")
        texts.append(text := "\n".join(part["text"] for part in parts if "text" in part))
        counts = [count_part(part, {}, options) for part in parts]
        count = int(directives(text).get("input", sum(count for _, count in counts)))
        if count > longest and config.get("autoTruncate") is False:
            raise invalid(f"The input token count is {count} but the model supports up to {longest}.")
        tokens[counts[-1][0]] += min(count, longest)
        statistics = {"token_count": min(count, longest), "truncated": count > longest}
        values = vector_for(text, config.get("outputDimensionality", options.dimensions))
        embeddings.append({"values": values, **({"statistics": statistics} if arrival.backend == "vertex" else {})})
    if arrival.backend == "vertex" and tokens.total() > _MOST_VERTEX_TOKENS:
        raise invalid(f"The input token count is {tokens.total()} but the model supports up to {_MOST_VERTEX_TOKENS}.")
    arrival.inputs = len(entries)
    if method == "predict":
        return Embedded("\n".join(texts), tokens, {"predictions": [{"embeddings": each} for each in embeddings]})
    reply: Json = {"embeddings": embeddings}
    if method == "embedContent":
        first: Json = embeddings[0]
        truncated = first.pop("statistics", {}).get("truncated")
        reply = {"embedding": embeddings[0], **({"truncated": True} if truncated else {})}
    details = [{"modality": name, "tokenCount": count} for name, count in tokens.items()]
    usage = {"promptTokenCount": tokens.total(), "promptTokensDetails": details}
    return Embedded("\n".join(texts), tokens, reply | {"usageMetadata": usage})

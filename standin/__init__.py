"""A local HTTP Gemini for the demo, tests and benchmarks. It shares no code with the limiter, since it judges it."""

from tokenpace.standin.answers import answer_for
from tokenpace.standin.client import StandIn
from tokenpace.standin.embeddings import vector_for
from tokenpace.standin.log import Arrival, Stats
from tokenpace.standin.options import Batching, Fault, Options, Phase, Pool, Quota
from tokenpace.standin.pool import SHARED_POOL
from tokenpace.standin.request import prompt_hash
from tokenpace.standin.server import serve
from tokenpace.standin.summary import QuotaUse, summarize
from tokenpace.standin.tokens import count_text

__all__ = [
    "SHARED_POOL",
    "Arrival",
    "Batching",
    "Fault",
    "Options",
    "Phase",
    "Pool",
    "Quota",
    "QuotaUse",
    "StandIn",
    "Stats",
    "answer_for",
    "count_text",
    "prompt_hash",
    "serve",
    "summarize",
    "vector_for",
]

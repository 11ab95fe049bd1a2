"""The record of what arrived."""

from dataclasses import dataclass

from tokenpace.standin.errors import Json
from tokenpace.standin.options import Backend, Verb


@dataclass(slots=True)
class Arrival:
    index: int
    arrived_at: float  # seconds since the epoch
    model: str
    verb: Verb
    backend: Backend
    ended_at: float | None = None  # None while in flight
    status: int = 200  # decided on arrival; 200 too for a reply that a fault then breaks
    fault: str | None = None  # the scripted fault that struck
    exceeded: str | None = None  # the quota that refused it
    input_tokens: int = 0
    output_tokens: int = 0  # of the whole answer, like thinking_tokens, even if it was cut short
    thinking_tokens: int = 0
    generated_tokens: int = 0  # thinking and output produced before the call ended
    quota_tokens: float = 0  # weighted, as charged to the quota
    billed: bool = False
    hung_up: bool = False
    prompt_hash: str = ""
    prompt_start: str = ""
    body: Json | None = None
    version: str = ""  # of the API, as in the path
    service_tier: str = "standard"
    searches: int = 0
    inputs: int = 1  # of an embedding request
    tool_use_tokens: int = 0
    billed_tool_use_tokens: int = 0  # Search's are free, and on Vertex so are Maps'

    @property
    def billed_tokens(self) -> int:
        return self.input_tokens + self.billed_tool_use_tokens + self.generated_tokens if self.billed else 0


@dataclass(frozen=True)
class Stats:
    arrivals: int
    in_flight: int  # generating, like the peak: countTokens is left out
    peak_in_flight: int


class Log:
    """Arrivals in order. The oldest are forgotten, and the rest keep their index."""

    def __init__(self) -> None:
        self._entries: dict[int, Arrival] = {}
        self._first = self._next = self._in_flight = self._peak = 0

    def begin(self, now: float, model: str, verb: Verb, backend: Backend, keep: int) -> Arrival:
        arrival = self._entries[self._next] = Arrival(self._next, now, model, verb, backend)
        self._next += 1
        while self._next - self._first > keep:
            del self._entries[self._first]
            self._first += 1
        self._in_flight += verb != "count"
        self._peak = max(self._peak, self._in_flight)
        return arrival

    def end(self, arrival: Arrival, now: float) -> None:
        arrival.ended_at = now
        self._in_flight -= arrival.verb != "count"

    def read(self, offset: int, limit: int) -> list[Arrival]:
        start = max(offset, self._first)
        return [self._entries[index] for index in range(start, min(start + limit, self._next))]

    def stats(self) -> Stats:
        return Stats(self._next, self._in_flight, self._peak)

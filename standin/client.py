"""Starts and steers a stand-in from Python."""

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any, Self
from urllib.parse import urlsplit

from tokenpace.standin.control_api import ARRIVALS, LOG_PAGE
from tokenpace.standin.errors import Json
from tokenpace.standin.log import Arrival, Stats
from tokenpace.standin.options import ErrorKind, Fault, Options, ReplyKind, ScriptedAnswer
from tokenpace.standin.request import prompt_hash


class StandIn:
    def __init__(self, url: str, pid: int | None = None) -> None:
        self.url, self.pid = url, pid

    @classmethod
    @contextmanager
    def launch(cls, **options: Any) -> Iterator[Self]:
        """Run a stand-in on a free loopback port. The keywords are the fields of `Options`."""
        line = Options(**options).model_dump_json()
        # In a session of its own it outlives Ctrl-C, so its log can still be read afterwards.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "tokenpace.standin"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
        ) as process:
            assert process.stdin and process.stdout
            try:
                print(line, file=process.stdin, flush=True)
                if not (url := process.stdout.readline().strip()):
                    raise RuntimeError(f"the stand-in ended at start-up with code {process.wait()}")
                yield cls(url, process.pid)
            finally:
                process.kill()

    def configure(self, **options: Any) -> None:
        """Replace the named fields of `Options`. Quota already used stays used."""
        self._post("configure", Options(**options).model_dump(include=set(options)))

    def fault(self, kind: ErrorKind | ReplyKind, **fields: Any) -> None:
        """Script a `Fault`. It strikes once, or without end if it has a `marker` or a `rate`, unless `times` says."""
        once = {} if fields.keys() & {"marker", "rate"} else {"times": 1}
        self._post("fault", Fault.model_validate({"kind": kind, **once, **fields}).model_dump())

    def answer(self, text: str = "", **fields: Any) -> None:
        """Script a `ScriptedAnswer`. Those that match a prompt are given in the order in which they were added."""
        self._post("answer", ScriptedAnswer(text=text, **fields).model_dump())

    def clear_faults(self) -> None:
        self._post("clear_faults")

    def replay(self, calls: Iterable[tuple[str, int, int] | tuple[str, int, int, int]]) -> None:
        """Give prompts their true counts: (prompt, input, output) or (prompt, input, output, thinking)."""
        self._post("replay", {prompt_hash(call[0]): (*call[1:], 0)[:3] for call in calls})

    def log(self, offset: int = 0) -> list[Arrival]:
        """Arrivals from index `offset` on, including those still in flight."""
        arrivals: list[Arrival] = []
        while True:
            page = ARRIVALS.validate_python(self._post("log", {"offset": offset})["arrivals"])
            arrivals += page
            if len(page) < LOG_PAGE:
                return arrivals
            offset = page[-1].index + 1

    def stats(self) -> Stats:
        return Stats(**self._post("stats"))

    def batches(self) -> Json:
        """Every batch job's state and size, the files that are stored, and how often each step was asked for."""
        return self._post("batches")

    def reset(self) -> None:
        """Go back to the state at launch: its options, and no log, answers, faults, replays or used quota."""
        self._post("reset")

    def _post(self, command: str, data: Json | None = None) -> Json:
        with closing(HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as connection:
            connection.request("POST", f"/_standin/{command}", json.dumps(data or {}))
            response = connection.getresponse()
            reply: Json = json.load(response)
        if response.status != 200:
            raise ValueError(f"the stand-in refused {command}: {reply['error']}")
        return reply

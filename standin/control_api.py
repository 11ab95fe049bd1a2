"""The control API: POST a JSON object to /_standin/<command>."""

import json
from dataclasses import asdict

from pydantic import NonNegativeInt, TypeAdapter
from tornado.web import RequestHandler

from tokenpace.standin.errors import Json
from tokenpace.standin.faults import Faults
from tokenpace.standin.log import Arrival
from tokenpace.standin.options import Fault, Options, ScriptedAnswer
from tokenpace.standin.provider import Provider

PATH = r"/_standin/(configure|answer|fault|clear_faults|replay|log|stats|batches|reset)"
# Small pages, so that reading a long log does not delay arrivals and distort their times.
LOG_PAGE = 500

_REPLAYS = TypeAdapter(dict[str, tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]])
ARRIVALS = TypeAdapter(list[Arrival])


class ControlHandler(RequestHandler):
    def initialize(self, provider: Provider) -> None:
        self._provider = provider

    def post(self, command: str) -> None:
        try:
            self.write(self._run(command, dict(json.loads(self.request.body or b"{}"))))
        except (ValueError, TypeError) as error:
            self.set_status(400)
            self.write({"error": str(error)})

    def _run(self, command: str, data: Json) -> Json:
        provider = self._provider
        match command:
            case "configure":
                provider.options = Options.model_validate(provider.options.model_dump() | data)
            case "answer":
                provider.answers.append(ScriptedAnswer.model_validate(data))
            case "fault":
                provider.faults.add(Fault.model_validate(data))
            case "clear_faults":
                provider.faults = Faults()
            case "replay":
                provider.replays.update(_REPLAYS.validate_python(data))
            case "reset":
                provider.reset()
            case "log":
                return {"arrivals": ARRIVALS.dump_python(provider.log.read(int(data.get("offset", 0)), LOG_PAGE))}
            case "batches":
                return provider.batches.report()
            case "stats":
                return asdict(provider.log.stats())
        return {}

"""Chooses the scripted fault for a call."""

import random
from dataclasses import dataclass

from tokenpace.standin.log import Arrival
from tokenpace.standin.options import Fault


@dataclass
class _Armed:
    fault: Fault
    dice: random.Random
    struck: int = 0


class Faults:
    """Of the faults that match a call, the one added first strikes."""

    def __init__(self) -> None:
        self._armed: list[_Armed] = []

    def add(self, fault: Fault) -> None:
        self._armed.append(_Armed(fault, random.Random(f"{fault.seed} {fault.kind}")))

    def remove(self, fault: Fault) -> None:
        self._armed = [armed for armed in self._armed if armed.fault is not fault]

    def strike(self, arrival: Arrival, prompt: str) -> Fault | None:
        for armed in self._armed:
            fault = armed.fault
            if _matches(fault, arrival, prompt) and (fault.rate is None or armed.dice.random() < fault.rate):
                armed.struck += 1
                if armed.struck == fault.times:
                    self._armed.remove(armed)
                return fault
        return None


def _matches(fault: Fault, arrival: Arrival, prompt: str) -> bool:
    return (
        fault.count_tokens == (arrival.verb == "count")
        and fault.model in (None, arrival.model)
        and (fault.marker is None or fault.marker in prompt)
        and (arrival.verb == "stream" or not fault.kind.startswith("stream_"))
    )

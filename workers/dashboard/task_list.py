"""How `infer` tasks read in Flower's list."""

import ast
from typing import Any

from celery import states
from celery.events import state as event_state

from tokenpace.tasks.task import ARGUMENTS
from tokenpace.workers.dashboard.wording import money

_FINAL = [states.SUCCESS, states.FAILURE, states.REVOKED]


class ListedTask(event_state.Task):  # type: ignore[misc]
    """Celery ranks a state that it does not know above all but success and failure, so a waiting task could never
    show as revoked, nor a queued one as received again. Here a final state stays, and otherwise the newest wins.
    """

    def event(self, type_: str, timestamp: float, local_received: float, fields: dict[str, Any]) -> None:
        is_late = timestamp < (self.timestamp or 0)

        def rank(state: str) -> int:
            return _FINAL.index(state) if state in _FINAL else len(_FINAL) + (is_late and state != self.state)

        super().event(type_, timestamp, local_received, fields, precedence=rank)


def readable(task: Any) -> Any:
    """Words in place of the two dicts that a worker's events carry."""
    if task.name not in ARGUMENTS:
        return task
    if task.kwargs:
        shown = ast.literal_eval(task.kwargs)
        # A bare lane would read as a customer.
        task.kwargs = " · ".join(f"{value} lane" if name == "lane" else value for name, value in shown.items())
    if task.state == states.SUCCESS and task.result:
        summary = ast.literal_eval(task.result)
        counts = [f"{tokens:,} {kind}" for kind, tokens in summary["usage"].items() if tokens and kind != "total"]
        task.result = " · ".join(
            [*counts, "cost unknown" if summary["cost_usd"] is None else money(summary["cost_usd"])]
        )
    return task

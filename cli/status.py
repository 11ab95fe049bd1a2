"""`tokenpace status`: the quota page, in a terminal."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tokenpace.workers.dashboard.figures import Figure
    from tokenpace.workers.dashboard.monitor import Monitor
    from tokenpace.workers.dashboard.snapshot import Snapshot

_WATCH_EVERY_S = 2.0
_ROWS = 10
_COLOURS = {"good": "green", "quiet": "default", "warn": "yellow", "bad": "red"}


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, one line each time.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every two seconds until Ctrl-C.")] = False,
) -> None:
    """Show quotas, backlog, holds, estimator health, and what each wait is for."""
    from rich.console import Console

    from tokenpace.cli.stack.embedded_redis import redis_for
    from tokenpace.config import load_settings
    from tokenpace.workers.dashboard.monitor import Monitor

    settings = load_settings()
    with redis_for(settings):
        monitor = Monitor(settings)
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(monitor, as_json)
        elif as_json:
            typer.echo(json.dumps(monitor.snapshot().to_dict(), indent=2))
        else:
            Console().print(render(monitor.snapshot()))


def _watch(monitor: "Monitor", as_json: bool) -> None:
    from rich.live import Live

    if as_json:
        for reading in _readings(monitor):
            typer.echo(json.dumps({"error": reading} if isinstance(reading, str) else reading.to_dict()))
        return
    with Live(auto_refresh=False) as live:
        for reading in _readings(monitor):
            view = _text(reading, "red") if isinstance(reading, str) else render(reading)
            # Into a pipe, a live view prints nothing until it ends.
            live.update(view, refresh=True) if live.console.is_terminal else live.console.print(view)


def _readings(monitor: "Monitor") -> Iterator["Snapshot | str"]:
    """Snapshots without end, or while Redis is away the reason."""
    from tokenpace.limiter.errors import RedisUnavailable

    while True:
        try:
            yield monitor.snapshot()
        except RedisUnavailable as error:
            yield str(error)
        time.sleep(_WATCH_EVERY_S)


def render(snapshot: "Snapshot") -> "RenderableType":
    from rich.console import Group

    from tokenpace.workers.dashboard import figures

    parts = [_text(notice, "yellow") for notice in figures.notices(snapshot)]
    parts.append(_grid(figures.fleet(snapshot)))
    for model in snapshot.models:
        sentence = _text(model.limit.sentence, _COLOURS[figures.tone(model)])
        parts += ["", _text(model.name, "bold"), sentence, _grid(figures.traffic(model) + figures.estimates(model))]
    if snapshot.customers:
        rows = [figures.customer_row(balance) for balance in snapshot.customers[:_ROWS]]
        parts += ["", _text("Largest customers", "bold"), _table(figures.CUSTOMER_COLUMNS, rows)]
    if snapshot.unknown_outcomes:
        rows = [figures.unknown_row(call, snapshot.at) for call in snapshot.unknown_outcomes[:_ROWS]]
        title = "Outcome unknown: the latest calls that were sent, never answered, and charged at an estimate"
        parts += ["", _text(title, "bold"), _table(figures.UNKNOWN_COLUMNS, rows)]
    return Group(*parts)


def _text(text: str, style: str = "") -> "RenderableType":
    """Names come from users, so neither markup nor a control character in them may act on the terminal."""
    from rich.text import Text

    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text), style, overflow="fold")


def _grid(figures: Sequence["Figure"]) -> "RenderableType":
    from rich.table import Column, Table

    grid = Table.grid(Column(min_width=15), Column(justify="right", min_width=12), Column(), padding=(0, 2))
    for figure in figures:
        grid.add_row(_text(figure.label), _text(figure.value, "bold"), _text(figure.note, "dim"))
    return grid


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> "RenderableType":
    from rich.table import Table

    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*map(_text, row))
    return table

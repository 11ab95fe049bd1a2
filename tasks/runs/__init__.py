"""What bulk runs tell the fleet of their progress, so that the dashboard can show them."""

from collections import Counter
from dataclasses import asdict, dataclass, fields, replace

from tokenpace.config import Settings
from tokenpace.limiter.store import Store
from tokenpace.limiter.store.scripts import LuaTable, Script, Step, ignore

_SAVE, _LIST, _ERASE = (Script(__file__, name) for name in ("save", "list", "erase"))
MOST_KEPT, _KEPT_S = 200, 30 * 86400
# A run that has not reported for this long, and has not said that it stopped, has lost its process or its Redis.
_SILENT_S = 30.0


@dataclass(frozen=True, kw_only=True)
class RunReport:
    """The latest word of the run that writes one output, or one shard of it. It has no text of any row."""

    id: str
    output: str
    shard: str | None = None
    model: str
    customer: str | None = None
    # "running", "done", "silent", "crashed", or why it stopped: one of `bulk.sending.progress.Stop`.
    state: str
    # rows = succeeded + failed + left. Failed rows include those that could not be sent.
    rows: int
    succeeded: int
    failed: int
    left: int
    # The rows that a limit keeps for a later run. They are in none of the other counts.
    past_limit: int = 0
    # Of those left: the rows that have been queued as tasks, that are in batch jobs, and that this run has yet to send.
    in_flight: int
    in_jobs: int = 0
    unsent: int = 0
    cost_usd: float | None = None
    max_cost_usd: float | None = None
    left_s: float | None = None
    due_in_s: float | None = None
    waiting_for: str | None = None
    # The kind of error of most of the latest rows, if many of them failed.
    failing_with: str | None = None
    # When this process began, and when the first that Redis knows of did.
    began_at: float
    first_began_at: float = 0.0
    reported_at: float = 0.0

    @property
    def is_running(self) -> bool:
        return self.state == "running"


def save_report(store: Store, report: RunReport) -> None:
    stated = {name: value for name, value in asdict(report).items() if value is not None}
    store.run(Step(_SAVE, {"report": stated, "most": MOST_KEPT, "kept_s": _KEPT_S}, ignore))


def read_reports(store: Store) -> list[RunReport]:
    """The runs that are under way, and then the others. Each part has the latest first."""
    reply = store.run(Step(_LIST, {"kept_s": _KEPT_S}, dict))
    reports = [
        replace(report, state="silent")
        if report.is_running and reply["now_s"] - report.reported_at > _SILENT_S
        else report
        for report in (_report(stored) for stored in reply["reports"])
    ]
    return sorted(reports, key=lambda each: (not each.is_running, -each.began_at, each.id))


def _report(stored: LuaTable) -> RunReport:
    """A later release's run may report more."""
    return RunReport(**{field.name: stored[field.name] for field in fields(RunReport) if field.name in stored})


def erase_reports(store: Store, settings: Settings, customer: str, *, dry_run: bool) -> Counter[str]:
    if not dry_run:
        store.run(Step(_ERASE, {"customer": customer}, ignore))
    return Counter()

"""Putting together the parts of a run with a deadline."""

from collections.abc import Callable

from tokenpace.tasks.application import App
from tokenpace.tasks.bulk.job import Job
from tokenpace.tasks.bulk.journal import Journal
from tokenpace.tasks.bulk.output import Output
from tokenpace.tasks.bulk.routes.book import JobBook
from tokenpace.tasks.bulk.routes.calls import FLEX_SUFFIX, FlexRoute, RoutedCollector
from tokenpace.tasks.bulk.routes.drafting import Workshop
from tokenpace.tasks.bulk.routes.loop import RoutedLoop
from tokenpace.tasks.bulk.routes.margins import Margins
from tokenpace.tasks.bulk.routes.offers import has_flex
from tokenpace.tasks.bulk.routes.savings import Savings
from tokenpace.tasks.bulk.routes.timetable import Timetable
from tokenpace.tasks.bulk.sending.remote import Remote
from tokenpace.tasks.bulk.sending.spending import Ceiling
from tokenpace.tasks.bulk.source import Source
from tokenpace.tasks.bulk.worklist import Problem, Worklist


def routed_loop(
    app: App,
    job: Job,
    source: Source,
    files: tuple[Worklist, Output, Journal],
    book: JobBook,
    remote: Remote,
    ceiling: Ceiling | None,
    on_problem: Callable[[Problem], object],
    say: Callable[[str], object],
) -> RoutedLoop:
    """With no deadline, the run begins nothing at half price, and only sees an earlier run's work to its end."""
    worklist, _, journal = files
    span_s, due_at = book.deadline
    timetable = Timetable(app, source.model, worklist, Margins(span_s, app.settings.call_timeout), due_at)
    flex_remote = Remote(app, source.common, journal.run_id + FLEX_SUFFIX, remote.queue)
    flex = FlexRoute(
        flex_remote, timetable, is_wanted=job.deadline is not None and has_flex(app.settings, source.model)
    )
    savings = Savings(app.limiter.pricer, job.output_path)
    collector = RoutedCollector(
        *files, remote, on_problem, source.shared_schema, book=book, timetable=timetable, flex=flex, savings=savings
    )
    shop = Workshop(app, source, worklist, journal, book, timetable, collector, ceiling)
    return RoutedLoop(shop, remote, flex, savings, say, has_deadline=job.deadline is not None)

"""What the dashboard says of a bulk run."""

from dataclasses import replace

import pytest

from tests.bulk.test_deadline import SHORT, provider  # noqa: F401 - a fixture
from tokenpace.tasks import bulk
from tokenpace.workers.dashboard.display.runs import run_figures
from tokenpace.workers.dashboard.monitor import Monitor


def report_of(fleet, job):
    [report] = [each for each in Monitor(fleet.settings).snapshot().runs if each.id == job.shard_digest]
    return report


def notes(report):
    return {each.label: each.note for each in run_figures(report, report.reported_at)}


@pytest.mark.usefixtures("provider")
@pytest.mark.parametrize("options", [{}, {"deadline": 600, "config": SHORT}], ids=["standard", "batch"])
def test_a_models_spend_has_all_that_a_run_cost(fleet, files, options):
    def spend_usd():
        return sum(model.usage.cost_usd or 0 for model in Monitor(fleet.settings).snapshot().models)

    files.write(files.prompts(6))
    before = spend_usd()
    summary = bulk.run(files.job(**options), app=fleet.app)
    assert summary.cost_usd > 0 and spend_usd() - before == pytest.approx(summary.cost_usd)


def test_a_trial_names_the_rows_that_it_left_for_later(fleet, files):
    files.write(files.prompts(30))
    bulk.run(job := files.job(limit=3), app=fleet.app)
    assert notes(report_of(fleet, job))["Rows done"] == "of 3 (27 more are past --limit), which is 100%"
    bulk.run(job := files.job(), app=fleet.app)
    report = report_of(fleet, job)
    assert notes(report)["Rows done"] == "of 30, which is 100%"
    assert "batch jobs" not in notes(report)["Cost"]
    assert "without the rows in batch jobs" in notes(replace(report, in_jobs=1))["Cost"]

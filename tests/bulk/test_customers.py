"""Whose a run's calls are: a member's, with tags, and never those of a customer who was erased."""

import pytest

from bench.servers import wait_for
from tokenpace.cli.run.options import tags_from
from tokenpace.tasks import InvalidRequest, bulk
from tokenpace.tasks.bulk import BulkError, runner


def test_the_member_and_the_tags_reach_the_ledger(fleet, files):
    files.write(files.prompts(3, "[[output=5]]"))
    options = ["--customer", files.tag, "--member", "ada", "--tag", "feature=a=b", "--tag", "team=x"]
    process = files.start(fleet.env, *options, "--max-output-tokens", "10")
    assert process.communicate() and process.returncode == 0
    used = sum(line["usage"]["total"] for line in files.lines().values())
    assert fleet.limiter.value(files.tag, member="ada") == used > 0
    store = fleet.limiter.store
    events = [str(fields) for _, fields in store.redis.xrange(store.key("events"))]
    assert sum(files.tag in event and "a=b" in event and "team" in event for event in events) == 3


def test_wrong_members_and_tags_are_refused_before_anything_is_written(fleet, files):
    files.write(files.prompts(1))
    for options in ({"member": "ada"}, {"tags": "feature=a"}):
        with pytest.raises(InvalidRequest, match=r"member|tag"):
            bulk.run(files.job(**options), app=fleet.app)
    for pairs in (["feature"], ["a=1", "a=2"]):
        with pytest.raises(BulkError, match="--tag"):
            tags_from(pairs)
    assert not files.output.exists()


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_run_does_not_bring_an_erased_customer_back(fleet, files, monkeypatch, is_killed):
    prompts = files.write(files.prompts(90, "[[latency=0.3]] [[output=1]]"))
    job, sent = files.job(customer=files.tag, config={"max_output_tokens": 2}), []
    real = runner.Remote.send

    def erase(_):
        wait_for(files.calls)
        fleet.limiter.erase(files.tag)
        monkeypatch.setattr(runner.Remote, "send", lambda _self, *args: sent.append(args))
        if is_killed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt if is_killed else BulkError):
        bulk.run(job, app=fleet.app, on_progress=erase)
    for _ in range(2):
        with pytest.raises(BulkError, match=f"customer '{files.tag}' was erased"):
            bulk.run(job, app=fleet.app)
    assert sent == [] and not list(fleet.limiter.export(files.tag))
    assert {line["error"]["kind"] for line in files.lines().values()} == {"erased"}
    monkeypatch.setattr(runner.Remote, "send", real)
    summary = bulk.run(files.job(config=job.config, retry_failed=True), app=fleet.app)
    assert summary.succeeded == len(prompts)

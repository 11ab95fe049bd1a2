import io
import json
import re
import time
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from bench.servers import RedisServer
from tests.inboxes import HandInbox
from tokenpace.cli.status import render
from tokenpace.gemini.errors import ProviderError
from tokenpace.limiter import BudgetExceeded, Limiter
from tokenpace.limiter.failures import Failures
from tokenpace.limiter.store import Store
from tokenpace.tasks import App
from tokenpace.workers.dashboard.display import chart, figures, metrics
from tokenpace.workers.dashboard.monitor import Monitor

PLANS = {"free": {"default": True, "entitlements": {"chat": {"limit": {"value": 100_000}}}}}


def families(snapshot):
    return {family.name: family for family in text_string_to_metric_families(metrics.exposition(snapshot).decode())}


def printed(snapshot):
    console = Console(file=io.StringIO(), width=200)
    console.print(render(snapshot))
    return console.file.getvalue()


@pytest.mark.parametrize(("window_s", "tpm"), [(5, 5000), (60, 60_000), (3600, 3_600_000)])
def test_a_full_quota_charts_on_the_quota_line_whatever_its_window(make_settings, window_s, tpm):
    monitor = Monitor(settings := make_settings(models={"m": {"tpm": tpm, "window": window_s}}))
    store = Limiter(settings).store
    now = int(store.now()) // 10
    for step in range(now - 100, now + 10):
        store.redis.hset(f"{store.prefix}at:developer\tpacer-history:{step // 60}:m", f"{step}:tokens", 10_000)
    store.redis.hset(f"{store.prefix}at:developer\tpacer-history:{(now - 90) // 60}:m", f"{now - 90}:refused", 3)
    [model] = monitor.snapshot().models
    drawn = chart.draw(model)
    assert model.usage.tokens_per_minute == model.quota_per_minute == 60_000
    assert (drawn.x_ticks[-1][1], drawn.line[0][1], drawn.line[-1]) == ("−30 min", 100, drawn.quota[-1])
    assert [bar[:2] for bar in drawn.refusals] == [(pytest.approx(50, abs=2), 3)]


def test_unknown_cost_is_never_zero(make_settings):
    models = {"m": {"tpm": 1000}, "priced": {"tpm": 1000, "prices": {"input": 1.0, "output": 1.0}}}
    snapshot = Monitor(make_settings(models=models)).snapshot()
    data = json.loads(json.dumps(snapshot.to_dict()))
    assert [model["usage"]["cost_usd"] for model in data["models"]] == [None, 0]
    assert data["spend"]["used_usd"] is None
    assert re.findall(r"pend +(\S+)", printed(snapshot)) == ["unknown", "unknown", "$0.00"]
    assert [each.labels for each in families(snapshot)["tokenpace_last_hour_spend_usd"].samples] == [
        {"model": "priced"}
    ]


def test_refusals_lagging_consumers_and_stray_tasks_are_noticed(make_settings):
    settings = make_settings(plans=PLANS, retention={"events": 10, "unread_events": 10})
    app = App(settings)
    app.limiter.events.consumer("billing")
    for _ in range(5):
        app.limiter.settle(app.limiter.reserve("ada", value=20_000), 20_000)
    assert app.limiter.reserve("ada", value=1) is None
    App(make_settings(prefix=settings.prefix, models={"stray": {"tpm": 1000}})).infer.delay("hello")
    app.infer.delay("hello")
    snapshot = Monitor(settings).snapshot()
    lagging, stray, refused = figures.notices(snapshot)
    assert "“billing” has 6 unread" in lagging and "1 task for “stray”" in stray and "“ada”" in refused
    assert (snapshot.models[0].limit.reason, snapshot.workers_wanted) == ("no_worker", 1)
    assert families(snapshot)["tokenpace_tasks_stuck"].samples[0].value == 2
    assert b"ada" not in metrics.exposition(snapshot)


def test_the_quota_used_is_the_fuller_of_tokens_and_requests(make_settings):
    settings = make_settings(models={"m": {"tpm": 10**7, "rpm": 60}})
    store = Limiter(settings).store
    now = int(store.now()) // 10
    for step in range(now - 10, now + 10):
        store.redis.hset(f"{store.prefix}at:developer\tpacer-history:{step // 60}:m", f"{step}:calls", 9)
    assert figures.traffic(Monitor(settings).snapshot().models[0])[0][:2] == ("Quota used", "90%")


def test_names_cannot_act_on_the_terminal(make_settings):
    settings = make_settings(models={"[/b]\x1b[2J": {"tpm": 1000}})
    Limiter(settings).reserve("[red]:smile:\u202e", value=5)
    text = printed(Monitor(settings).snapshot())
    assert r"[/b]\x1b[2J" in text and r"[red]:smile:\u202e" in text
    assert "\x1b" not in text


def test_the_example_alerts_use_series_and_reasons_that_exist(make_settings):
    known = families(Monitor(make_settings()).snapshot())
    reasons = {sample.labels["reason"] for sample in known["tokenpace_limited_by"].samples}
    [group] = yaml.safe_load((Path(__file__).parents[2] / "docs" / "alerts.yml").read_text())["groups"]
    rules = " ".join(rule["expr"] for rule in group["rules"])
    assert {"tokenpace_redis_up"} < set(re.findall(r"tokenpace_\w+", rules)) <= known.keys()
    assert {"paused", "failing"} < set("|".join(re.findall(r'reason=~"(.*?)"', rules)).split("|")) <= reasons


def test_a_full_redis_is_shown(tmp_path, make_settings):
    with RedisServer(tmp_path, persist=False) as redis, App(make_settings(redis_url=redis.url)) as app:
        app.infer.delay("hello")
        for number in range(100):
            app.backend.store_result(f"unread-{number}", "x" * 100_000, "SUCCESS")
        monitor = Monitor(app.settings)
        assert not figures.notices(monitor.snapshot())
        limit = round(redis.client.info("memory")["used_memory"] / 0.9)
        redis.client.config_set("maxmemory", limit)
        monitor.snapshot()
        assert HandInbox(app, 1).fetch([app.settings.prefix]) == []
        snapshot = monitor.snapshot()
    assert snapshot.models[0].limit.reason == "redis_full"
    assert re.search(rf"too full for new tasks.*Redis memory .* of {limit / 1e6:.1f} MB", printed(snapshot), re.S)
    series = families(snapshot)
    assert [series[f"tokenpace_redis_{name}"].samples[0].value for name in ("limit_bytes", "refusing")] == [limit, 1]


def fail(settings, times, customer="ada", error=None, began_at=None):
    error = error or ProviderError("no", kind="server", status=500)
    for _ in range(times):
        Failures(Store(settings)).note(error, "m", customer, began_at=began_at or time.monotonic())


def test_denials_do_not_push_a_fault_out_of_the_lists(make_settings):
    settings = make_settings(models={"m": {"tpm": 1000}}, plans=PLANS)
    limiter = Limiter(settings)
    limiter.settle(limiter.reserve("ada", value=1), 1)
    fail(settings, 1)
    for reason in ("limit", "cap", "deployment_cap", "suspended"):
        fail(settings, 10, error=BudgetExceeded("no", reason=reason))
    monitor = Monitor(settings)
    for listed in (monitor.snapshot().failed_calls, monitor.customer("ada").failed_calls):
        assert (len(listed), listed[0].cause) == (20, "server")


def test_a_few_failures_among_many_answers_are_counted_and_a_fifth_is_failing(make_settings):
    settings = make_settings(models={"m": {"tpm": 10**9}})
    limiter, monitor = Limiter(settings), Monitor(settings)

    def reason_after(failures, answers):
        fail(settings, failures)
        for _ in range(answers):
            limiter.pace("m", 10).correct(10)
        return monitor.snapshot().models[0].limit.reason

    assert reason_after(6, 50) != "failing"
    assert reason_after(10, 1) == "failing"
    fail(settings, 1, error=KeyError("the prompt"))
    snapshot = monitor.snapshot()
    assert snapshot.models[0].failures == {"server": 16, "internal": 1}
    assert "the prompt" not in printed(snapshot) and len(snapshot.failed_calls) == 6


def test_an_erasure_clears_failures_even_of_calls_under_way(make_settings):
    settings, began_at = make_settings(), time.monotonic()
    fail(settings, 2, "ada")
    fail(settings, 1, "bob")
    Limiter(settings).erase("ada")
    fail(settings, 1, "ada", began_at=began_at)
    snapshot = Monitor(settings).snapshot()
    assert [call.customer for call in snapshot.failed_calls] == ["bob"]
    assert snapshot.models[0].failures == {"server": 4}

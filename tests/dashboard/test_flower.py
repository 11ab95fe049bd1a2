"""A real Flower, worker and browser, behind a login and a URL prefix, on a Redis with a password."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from celery import Celery
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from bench.fleet import Fleet
from bench.screenshot import browser_page, flower
from bench.servers import RedisServer, wait_for
from tests.fleets import sent
from tokenpace.config import load_settings
from tokenpace.standin import StandIn
from tokenpace.tasks import App, BudgetExceeded

PASSWORD, PROMPT = "redis-pass-phrase", "confidential-prompt"
MODEL, CUSTOMER = "m<i>", "<img src=x onerror=alert(1)>'"
PRICES = {"input": 10.0, "output": 100.0}
MODELS = {MODEL: {"tpm": 20_000, "window": 2, "prices": PRICES}, "slow": {"tpm": 1000, "count": "estimate"}}

expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flower")
    with (
        RedisServer(folder, password=PASSWORD) as redis,
        StandIn.launch() as standin,
        Fleet(folder, redis.url, standin, models=MODELS, default_model=MODEL) as fleet,
        flower(fleet.env | {"FLOWER_BASIC_AUTH": "ops:secret"}, folder, "--url-prefix", "/ops/") as url,
        httpx2.Client(base_url=url.removesuffix("tokenpace"), auth=("ops", "secret"), timeout=30) as http,
        browser_page(http_credentials={"username": "ops", "password": "secret"}) as page,
    ):
        fleet.add_workers()
        wait_for(lambda: http.get("workers?json=1").json()["data"], what="Flower to hear the worker")
        yield SimpleNamespace(redis=redis, standin=standin, fleet=fleet, url=url, http=http, page=page)


def state_of(stack, job):
    reply = stack.http.get(f"api/task/info/{job.id}")
    return reply.is_success and reply.json()["state"]


def test_counters_and_histograms_are_the_fleets_and_outlive_flower(open_fleet):
    def scrape():
        with flower(fleet.env, fleet.folder) as url:
            text = httpx2.get(url.replace("tokenpace", "metrics"), timeout=30).text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return {(each.name.removeprefix("tokenpace_"), *sorted(each.labels.values())): each.value for each in samples}

    with open_fleet(0) as fleet:
        fleet.infer("first", customer="ada")
        assert scrape()["calls_total", "exact", "m"] == 1
        fleet.standin.fault("bare", times=2)
        fleet.infer("[[latency=0.6 thinking=7]] second", customer="ada")
        fleet.limiter.suspend("ada")
        with pytest.raises(BudgetExceeded):
            fleet.infer("third", customer="ada")
        seen, answered = scrape(), sent(fleet, status=200)
    inputs, generated = sum(call.input_tokens for call in answered), sum(call.generated_tokens for call in answered)
    assert (seen["calls_total", "exact", "m"], seen["tokens_total", "input", "m"]) == (2, inputs)
    assert (seen["tokens_total", "m", "thinking"], seen["tokens_total", "m", "output"]) == (7, generated - 7)
    assert seen["cost_usd_total", "exact", "m"] == pytest.approx((inputs + 2 * generated) / 1e6)
    assert (seen["provider_refusals_total", "busy", "m"], seen["budget_refusals_total", "m", "suspended"]) == (2, 1)
    assert (seen["latency_seconds_count", "m"], seen["wait_seconds_bucket", "+Inf", "m"]) == (2, 2)
    assert seen["latency_seconds_bucket", "0.5", "m"] <= 1 and seen["latency_seconds_sum", "m"] >= 0.55
    assert not any("ada" in key for key in seen)


def test_the_tab_agrees_with_the_providers_log(stack):
    fleet, page, requested = stack.fleet, stack.page, []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(stack.url.replace("tokenpace", "workers"))
    page.get_by_role("link", name="tokenpace").click()
    card = page.locator(".tp-model").first

    def figure(label):
        return card.locator(f'[data-figure="{label}"] .tp-value')

    expect(card.locator("h2")).to_have_text(MODEL)
    expect(card).to_have_attribute("data-reason", "empty")
    before = len(stack.standin.log())
    stack.standin.fault("per_minute", retry_delay_s=0.1)
    fleet.control.pause(MODEL, "<b>audit</b>")
    jobs = [fleet.infer.delay(f"{PROMPT} {n} " + "word " * 400, customer=CUSTOMER) for n in range(200)]
    expect(card.locator(".tp-sentence")).to_contain_text("<b>audit</b>")
    expect(figure("Backlog")).to_have_text("200")
    assert stack.http.get("api/queues/length").json()["active_queues"][0]["messages"] == 200
    assert ">200<" in stack.http.get("broker", follow_redirects=True).text

    fleet.control.resume(MODEL)
    wait_for(lambda: fleet.control.view(MODEL).slowed_by, what="the 429")
    fleet.control.resume(MODEL)
    # Slow enough that the run cannot end before the browser has seen it.
    fleet.control.set_quota(MODEL, tpm=5000)
    expect(card.locator(".tp-sentence")).to_have_text("The token quota is the limit: 5,000 tokens every 2 s.")
    expect(figure("Rate in force")).to_have_text("150k/min")
    fleet.control.set_quota(MODEL, tpm=2_000_000)
    for job in jobs:
        job.get(timeout=60)

    log = [call for call in stack.standin.log() if call.model == MODEL and call.verb == "generate"]
    answered = [call for call in log if call.status == 200]
    inputs, outputs = sum(call.input_tokens for call in answered), sum(call.output_tokens for call in answered)
    expect(figure("Answered")).to_have_text(str(len(answered)))
    expect(card.locator('[data-figure="Answered"]')).to_contain_text(f"{inputs:,} tokens")
    expect(figure("429s")).to_have_text(str(sum(call.status == 429 for call in log)))
    expect(card.locator(".tp-refusal")).to_have_count(1)
    cost_usd = (inputs * PRICES["input"] + outputs * PRICES["output"]) / 1e6
    assert float(figure("Spend").inner_text().lstrip("$")) == pytest.approx(cost_usd, abs=0.0051)
    assert f'tokenpace_last_hour_tokens{{model="{MODEL}"}} {float(inputs)}' in stack.http.get("metrics").text

    expect(figure("Input error")).to_be_hidden()
    card.locator("summary").click()
    fleet.control.set_quota(MODEL, tpm=3_000_000)
    expect(figure("Rate in force")).to_have_text("90M/min")
    expect(figure("Input error")).to_be_visible()

    page.get_by_role("link", name="Customers").click()
    page.get_by_label("Search customers").fill("<b>nobody")
    expect(page.locator("#tp-customers")).to_contain_text("“<b>nobody”")
    page.get_by_label("Search customers").fill("<IMG")
    used = sum(call.billed_tokens for call in stack.standin.log(before) if call.verb == "generate")
    expect(page.locator("#tp-customers td")).to_contain_text([CUSTOMER, f"{used:,}"])
    assert all(url.startswith((str(stack.http.base_url), "data:")) for url in requested)

    command = [Path(sys.executable).with_name("tokenpace"), "status", "--json"]
    status = json.loads(subprocess.run(command, env=fleet.env, capture_output=True, check=True).stdout)
    assert status["models"][0]["usage"]["tokens"] == inputs


def test_tasks_show_their_stage_and_nothing_private(stack):
    fleet, page = stack.fleet, stack.page
    # The first call takes most of a minute's quota, so the second must wait.
    fleet.infer.delay("word " * 600, model="slow", input_tokens=900).get(timeout=60)
    job = fleet.infer.delay(PROMPT, model="slow", customer="grace", input_tokens=900, lane="bulk")
    wait_for(lambda: state_of(stack, job) == "STARTED")
    page.goto(f"{stack.url}/tasks")
    row = page.locator("tr", has_text=job.id)
    expect(row).to_contain_text("waiting")
    fleet.control.pause("slow")
    wait_for(lambda: state_of(stack, job) == "RETRY")
    stack.standin.configure(latency_s=1.5)
    fleet.control.set_quota("slow", tpm=10**9)
    fleet.control.resume("slow")
    wait_for(lambda: 'data-state="calling"' in stack.http.get("tokenpace/task", params={"id": job.id}).text)
    stack.standin.configure(latency_s=0)
    result = job.get(timeout=60)
    wait_for(lambda: state_of(stack, job) == "SUCCESS")

    expect(row.locator("td")).to_contain_text(["done", "grace", "slow"])
    expect(row).to_contain_text("{input} input · {output} output · cost unknown".format(**result["usage"]))
    paths = ["workers", "broker", "metrics", "tokenpace", "api/workers", "api/tasks"]
    for path in [*paths, f"task/{job.id}", f"api/task/result/{job.id}"]:
        text = stack.http.get(path, follow_redirects=True).raise_for_status().text
        assert not [secret for secret in (PASSWORD, PROMPT, result["text"][:30]) if secret in text], path


def test_a_stock_apps_own_event_shows_no_prompt(stack):
    with Celery(broker=stack.redis.url, set_as_current=False) as stock:
        stock.conf.update(task_send_sent_event=True, event_exchange=stack.fleet.app.conf.event_exchange)
        job = stock.send_task("tokenpace.infer", [PROMPT], queue="unserved")
    wait_for(lambda: state_of(stack, job))
    assert PROMPT not in stack.http.get("api/tasks").text


def test_a_workers_page_opens(stack):
    assert wait_for(lambda: stack.http.get("worker/w0@test").is_success, timeout_s=10, what="the worker's page")
    assert PASSWORD not in stack.http.get("worker/w0@test").text + stack.http.get("api/workers").text


def test_a_call_with_an_unknown_outcome_is_listed(stack):
    stack.standin.fault("drop", marker="lost-call", times=1)
    job = stack.fleet.infer.delay("lost-call", model="slow", customer="lin", lane="interactive")
    stack.fleet.control.set_quota("slow", tpm=10**9)
    wait_for(lambda: job.id in stack.http.get("tokenpace/tasks").text.partition("Outcome unknown")[2])
    job.get(timeout=60)


def test_the_page_needs_the_login(stack):
    ours = ("history?format=csv", "tasks", "task?id=x", "customers", "customer?id=lin&format=csv", "runs", "run?id=x")
    for path in ("tokenpace", *(f"tokenpace/{each}" for each in ours), "task/x", "api/queues/length", "metrics"):
        assert stack.http.get(path, auth=None).status_code == 401
    assert stack.http.post("api/task/revoke/x", auth=None).status_code == 401
    assert stack.http.post("api/task/revoke/x", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


@pytest.mark.parametrize(("options", "status"), [((), 401), (("--open-metrics",), 200)])
def test_metrics_are_shut_under_oauth_unless_they_are_opened(stack, options, status):
    oauth = ("--auth=ops@example.test", "--auth-provider=flower.views.auth.GithubLoginHandler")
    with flower(stack.fleet.env, stack.fleet.folder, *oauth, *options) as url:
        reply = httpx2.get(url.replace("tokenpace", "metrics"), timeout=30)
        assert (reply.status_code, "tokenpace_threads " in reply.text) == (status, status == 200)
        assert httpx2.get(url, timeout=30).status_code == 302


def test_near_misses_of_the_address_lead_to_the_page(stack):
    for url in (f"{stack.url}/", stack.url.removesuffix("/tokenpace")):
        assert stack.http.get(url, follow_redirects=True).url == stack.url


def test_a_control_with_no_effect_does_not_report_success(stack):
    for path in ("task/rate-limit/tokenpace.infer", "task/timeout/tokenpace.infer", "worker/pool/grow/w0@test"):
        assert "no effect" in stack.http.post(f"api/{path}").text


def test_a_frozen_redis_is_reported_and_freezes_nothing(stack):
    stack.page.goto(stack.url)
    stack.redis.process.send_signal(signal.SIGSTOP)
    try:
        with ThreadPoolExecutor() as pool:
            broker = pool.submit(stack.http.get, "tokenpace/customers")
            for _ in range(3):
                assert stack.http.get("healthcheck").text == "OK"
            assert not broker.done()
        # By now no earlier snapshot is still fresh.
        metrics = stack.http.get("metrics").text
        expect(stack.page.get_by_role("alert")).to_contain_text("not available")
        assert "not available" in broker.result().text and PASSWORD not in broker.result().text
        assert "tokenpace_redis_up 0.0" in metrics and "flower_events" in metrics
    finally:
        stack.redis.process.send_signal(signal.SIGCONT)
    expect(stack.page.get_by_role("alert")).to_be_hidden()


def test_the_queues_length_on_the_embedded_redis(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("e")
    monkeypatch.setenv("TOKENPACE_STATE_DIR", str(folder))
    (folder / "tokenpace.toml").write_text("[models.m]\ntpm = 1000")
    with flower(dict(os.environ), folder) as url, App(load_settings(folder / "tokenpace.toml")) as app:
        for _ in range(17):
            app.infer.apply_async(["hello"], ignore_result=True)
        assert ">17<" in httpx2.get(url.replace("tokenpace", "broker"), timeout=30, follow_redirects=True).text


def test_the_command_line_leaves_the_garbage_collector_as_it_is():
    """Flower's dropped tasks are in cycles. With rarer collections, they took hundreds of megabytes."""
    code = (
        "import atexit, gc; from tokenpace.cli.main import main; usual = gc.get_threshold();"
        "atexit.register(lambda: print(gc.get_threshold() == usual)); main()"
    )
    done = subprocess.run([sys.executable, "-c", code, "flower", "--help"], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "True"

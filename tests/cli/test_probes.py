"""`tokenpace health`, `tokenpace check` and the Kubernetes manifests."""

import os
import re
import signal
import subprocess
from contextlib import ExitStack

import httpx2
import kubernetes_validate
import pytest
import yaml

from bench.servers import RedisServer, free_port, wait_for
from tests.cli.conftest import ROOT, TOKENPACE
from tests.fleets import ROOMY, billed, sent
from tests.gemini.conftest import answer, provider, scripted_server  # noqa: F401 - they are fixtures
from tests.test_docs import blocks
from tokenpace.cli.stack.processes import is_listening
from tokenpace.config import Settings
from tokenpace.gemini.checking import SetUpCheck
from tokenpace.standin import answer_for

FLASH, EMBEDDER = "gemini-3.5-flash-lite", "gemini-embedding-2"


def tokenpace(fleet, *words, **env):
    done = subprocess.run(
        [TOKENPACE, *words], env=fleet.env | env, capture_output=True, text=True, timeout=90, check=False
    )
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout


def test_health_follows_the_workers_loop_and_only_readiness_follows_redis(open_fleet, tmp_path):
    with RedisServer(tmp_path) as redis, open_fleet(0, redis_url=redis.url) as fleet:
        fleet.env["TOKENPACE_STATE_DIR"] = str(tmp_path / "state")

        def codes():
            return tokenpace(fleet, "health")[0], tokenpace(fleet, "health", "--ready")[0]

        assert codes() == (1, 1)
        [worker] = fleet.add_workers()
        assert codes() == (0, 0)
        assert tokenpace(fleet, "health", TOKENPACE_REDIS_URL=f"{redis.url}9")[0] == 1
        redis.stop()
        assert codes() == (0, 1)
        worker.send_signal(signal.SIGSTOP)
        [pulse] = (tmp_path / "state" / "workers").iterdir()
        os.utime(pulse, (0, 0))
        assert "loop has not run" in tokenpace(fleet, "health")[1]
        worker.send_signal(signal.SIGCONT)
        wait_for(lambda: tokenpace(fleet, "health")[0] == 0, what="the loop to run again")
        worker.kill()
        worker.wait()
        assert codes() == (1, 1)


@pytest.fixture(scope="module")
def running(open_fleet):
    models = {FLASH: {"tpm": 10**6}, EMBEDDER: {"tpm": 10**6}, "gpt-4.1-mini": {"tpm": 10**6}}
    with open_fleet(0, models=models) as fleet:
        yield fleet


def test_check_tries_each_model_and_spends_no_more_than_it_says(fleet):
    code, output = tokenpace(fleet, "check")
    promised, spent = (float(usd) for usd in re.findall(r"(?:at most|spent) \$(\d\.\d+)", output))
    assert (code, "FAILED" in output) == (0, False), output
    assert [(call.model, call.verb) for call in fleet.standin.log()] == [
        *((FLASH, verb) for verb in ("count", "generate", "stream")),
        (EMBEDDER, "embed"),
    ]
    assert 0 < spent <= promised < 0.001
    assert sum(row.used for row in fleet.limiter.export()) == billed(sent(fleet))


def test_check_names_a_missing_key(fleet):
    code, output = tokenpace(fleet, "check", GEMINI_API_KEY="")
    assert (code, output.count("FAILED  credentials: no API key"), fleet.standin.log()) == (1, 2, [])


def failures(settings):
    return [(finding.what, finding.fix) for finding in SetUpCheck(settings).findings() if finding.fix]


@pytest.mark.parametrize(
    ("fault", "more", "what", "fix"),
    [
        ("bad_key", {"count_tokens": True}, "credentials", "GEMINI_API_KEY"),
        ("internal", {"count_tokens": True}, "count", "check again"),
        ("not_found", {}, "call", "model's name"),
        ("zero_quota", {}, "call", "enable billing"),
        ("prepay_empty", {}, "call", "add credit"),
        ("no_usage", {"times": 1}, "call's usage", "usageMetadata"),
        ("stream_cut", {}, "stream", "gateway"),
    ],
)
def test_check_names_each_fault_with_its_fix_and_pauses_nothing(fleet, fault, more, what, fix):
    fleet.standin.fault(fault, model=FLASH, **more)
    [(seen_what, seen_fix)] = failures(fleet.settings)
    assert (seen_what, fix in seen_fix, fleet.control.view(FLASH).paused_for) == (what, True, None)


@pytest.mark.parametrize(
    ("table", "reply", "whats"),
    [
        (ROOMY, answer(promptTokenCount=10, thoughtsTokenCount=500), ["call's usage", "stream's usage"]),
        (ROOMY, answer(promptTokenCount=900), ["call's usage", "stream's usage"]),
        ({"tpm": 1000}, answer(promptTokenCount=10) | {"modelVersion": FLASH}, ["model", "price"]),
    ],
    ids=["limit ignored", "count differs", "alias with no price"],
)
def test_check_names_a_reply_that_is_not_as_assumed(make_settings, provider, table, reply, whats):  # noqa: F811
    provider.replies = [(200, reply)]
    settings = make_settings(models={"m": table}, gemini={"base_url": provider.url})
    assert [what for what, _ in failures(settings)] == whats


def test_check_takes_a_name_that_gemini_lacks_for_another_providers(fleet, make_settings):
    fleet.standin.fault("not_found", count_tokens=True)
    settings = make_settings(models={"our-deployment": ROOMY}, gemini={"base_url": fleet.standin.url})
    assert (failures(settings), sent(fleet)) == ([], [])


def test_check_makes_no_call_without_redis(fleet, make_settings, tmp_path):
    settings = make_settings(redis_url=f"unix://{tmp_path}/none", gemini={"base_url": fleet.standin.url})
    assert ([what for what, _ in failures(settings)], fleet.standin.log()) == (["server"], [])


@pytest.fixture(scope="module")
def documents():
    paths = sorted((ROOT / "examples" / "kubernetes").iterdir())
    return {
        (each["kind"], each["metadata"]["name"]): each
        for path in paths
        for each in yaml.safe_load_all(path.read_text())
    }


def test_the_manifests_fit_their_schemas_and_the_defaults(documents):
    for document in documents.values():
        kubernetes_validate.validate(document, "1.33", strict=True)
    pod = documents["Deployment", "tokenpace-worker"]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > Settings().call_timeout
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(documents["Service", "tokenpace-flower"] | {"spek": {}}, "1.33", strict=True)


def test_the_manifests_commands_serve_a_call_with_the_manuals_secret(documents, open_fleet, redis_server, tmp_path):
    [worker], [flower] = (
        documents["Deployment", f"tokenpace-{name}"]["spec"]["template"]["spec"]["containers"]
        for name in ("worker", "flower")
    )
    [metric] = documents["HorizontalPodAutoscaler", "tokenpace-worker"]["spec"]["metrics"]
    [steps] = blocks(ROOT / "docs/operation.md", "sh", "Kubernetes")
    values = {"TOKENPACE_REDIS_URL": redis_server.url, "GEMINI_API_KEY": "dummy", "FLOWER_BASIC_AUTH": "ops:dummy"}
    secret = {name: values[name] for name in re.findall(r"--from-literal=(\w+)=", steps)}
    port = free_port()
    on_loopback = {"tokenpace": TOKENPACE, "0.0.0.0": "127.0.0.1", "5555": str(port)}

    def start(container, command):
        """Start a command of the container's, with none of the secret but what its manifest hands over."""
        env = {name: value for name, value in os.environ.items() if name not in values}
        env |= secret if "envFrom" in container else {}
        for each in container["env"]:
            if "valueFrom" in each:
                env[each["name"]] = secret[each["valueFrom"]["secretKeyRef"]["key"]]
            else:
                env[each["name"]] = each["value"].replace("/tmp/", f"{tmp_path}/")
        words = [on_loopback.get(word, word) for word in command]
        process = stack.enter_context(subprocess.Popen(words, cwd=fleet.folder, env=env))
        stack.callback(process.kill)
        return process

    def get(path, login=None):
        return httpx2.get(f"http://127.0.0.1:{port}{path}", auth=login, timeout=30).raise_for_status().text

    with open_fleet(0) as fleet, ExitStack() as stack:
        pod = start(worker, worker["command"])
        start(flower, flower["command"])
        assert fleet.infer.delay("Hello").get(timeout=60)["text"] == answer_for("Hello")
        probes = [
            start(worker, worker[f"{kind}Probe"]["exec"]["command"]) for kind in ("startup", "liveness", "readiness")
        ]
        assert [probe.wait(60) for probe in probes] == [0, 0, 0]
        wait_for(lambda: is_listening(port), what="Flower")
        assert get(flower["livenessProbe"]["httpGet"]["path"]) == "OK"
        sample = f"\n{metric['external']['metric']['name']} "
        wait_for(lambda: sample in get("/metrics", ("ops", "dummy")), what="the autoscaler's metric")
        pod.terminate()
        assert (pod.wait(60), len(sent(fleet))) == (0, 1)

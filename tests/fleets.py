"""Settings and readings that the tests with real workers share."""

from google import genai

from bench.servers import wait_for

# On Vertex, the oldest supported SDK sends some embedding models one input at a time.
IS_OLDEST_SDK = genai.__version__.startswith("2.34.")

ROOMY = {"tpm": 10**9, "count": "estimate", "prices": {"input": 1.0, "output": 2.0}}


def limited(value, **more):
    return {"entitlements": {"chat": {"limit": {"credit": "token", "value": value, **more}}}}


POLICY = {
    "credits": {"token": {"price": 0.001}},
    "plans": {"big": {"default": True, **limited(10**12)}, "small": limited(100_000)},
}


def learned_key(limiter, name):
    """The key of something that is learned from the first endpoint's server."""
    return f"{limiter.store.prefix}at:{limiter.settings.gemini.server}\t{name}"


def sent(fleet, marker="", **fields):
    """The generate calls that reached the stand-in."""
    return [
        call
        for call in fleet.standin.log()
        if call.verb != "count"
        and marker in call.prompt_start
        and all(getattr(call, k) == v for k, v in fields.items())
    ]


def billed(calls):
    return sum(call.billed_tokens for call in calls)


def answers(jobs, timeout=90):
    return [job.get(timeout=timeout, propagate=False) for job in jobs]


def stage_count(fleet, stage, model):
    return sum(getattr(report, stage).get(model, 0) for report in fleet.app.flows.census().workers)


def wait_until_idle(fleet):
    wait_for(fleet.settled, what="an empty broker")

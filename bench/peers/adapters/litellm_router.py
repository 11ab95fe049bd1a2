"""LiteLLM's Router with `itpm`. It cannot wait, so a caller that it refuses asks again when its counter resets."""

import os
import time

import litellm

from bench.peers.adapters import Call, Job, Sender

_OWN_REFUSAL = "Model rate limit exceeded"
# Without prices it spends time on every call looking for them.
_PRICES = {"input_cost_per_token": 3e-7, "output_cost_per_token": 2.5e-6}


def connect(job: Job) -> Sender:
    litellm.telemetry = False
    litellm.suppress_debug_info = True
    model = f"gemini/{job.model}"
    params = {"model": model, "api_base": f"{job.standin_url}/v1beta", "api_key": "dummy", **_PRICES}
    deployment = {"litellm_params": params | {"itpm": job.limit}, "model_info": {"id": job.model}}
    router = litellm.Router(
        model_list=[{"model_name": job.model, **deployment}],
        redis_url=job.redis_url,
        optional_pre_call_checks=["enforce_model_rate_limits"],
        # As for the others, a call that meets a 429 is dropped.
        num_retries=0,
    )

    def padded(call: Call) -> list[dict[str, str]]:
        """It counts the prompt itself, so pad that until its count is the true one."""
        counted = litellm.token_counter(model=model, messages=[{"role": "user", "content": call.prompt}])
        return [{"role": "user", "content": call.prompt + " a" * (call.input_tokens - counted)}]

    def send(call: Call) -> float:
        messages = padded(call)
        while True:
            started = time.monotonic()
            try:
                router.completion(model=job.model, messages=messages)
            except litellm.RateLimitError as error:
                if _OWN_REFUSAL in str(error):
                    time.sleep(60 - time.time() % 60)
                    continue
            return started

    # Much loads on first use, so make one call to another model before the clock starts.
    litellm.completion(messages=padded(Call("", 20, 0)), **params | {"model": "gemini/gemini-warm-up"})
    # It needs far more CPU for a call than the others, and its bursts must not make their calls late.
    os.nice(10)
    return send

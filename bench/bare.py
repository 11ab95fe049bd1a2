"""The baseline for bench/throughput.py: a stock Celery worker whose task only calls the SDK.

It gets a connection for each thread and a frozen heap, which are the fastest settings that were found for it.
Run as `python -m bench.bare REDIS_URL STANDIN_URL THREADS`.
"""

import gc
import sys
import threading
from typing import Any

import httpx2
from celery import Celery
from google import genai


class ConnectionPerThread(httpx2.Client):
    """One shared pool would be scanned whole for every request."""

    _own, _tls = threading.local(), httpx2.create_ssl_context()

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if not hasattr(self._own, "client"):
            self._own.client = httpx2.Client(verify=self._tls, limits=httpx2.Limits(max_connections=1))
        return self._own.client.send(request, **options)


def make_app(redis_url: str) -> Celery:
    app = Celery("bare", broker=redis_url, backend=redis_url, set_as_current=False)
    app.conf.update(
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_send_task_events=True,
        result_backend_thread_safe=True,
        redis_max_connections=600,
    )
    return app


def main(redis_url: str, standin_url: str, threads: str) -> None:
    app = make_app(redis_url)
    client = genai.Client(
        enterprise=False, http_options={"base_url": standin_url, "httpx_client": ConnectionPerThread()}
    )
    one_request = {"automatic_continuation": False, "automatic_function_calling": {"disable": True}}
    plain = genai.types.GenerateContentConfig(**one_request)

    @app.task(name="bare.generate")
    def generate(model: str, contents: Any, settings: dict[str, Any] | None) -> dict[str, Any]:
        config = genai.types.GenerateContentConfig(**one_request, **settings) if settings else plain
        response = client.models.generate_content(model=model, contents=contents, config=config)
        return {"text": response.text, "total": response.usage_metadata.total_token_count}

    gc.freeze()
    app.worker_main(["worker", "--pool", "threads", "--concurrency", threads, "--without-mingle", "--without-gossip"])


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Remakes docs/img/flower.png: the quota page after three minutes of a real run against the stand-in.

One model has more work than quota, and meets one scripted 429. The other has a trickle.
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from bench.fleet import Fleet
from bench.servers import RedisServer
from tokenpace.standin import StandIn
from tokenpace.standin.samples import LANGUAGES, sample_size, sample_text

PICTURE = Path(__file__).parent.parent / "docs" / "img" / "flower.png"
BUSY, QUIET = "gemini-3.5-flash-lite", "gemini-3.5-flash"
QUOTAS = {BUSY: {"tpm": 500_000}, QUIET: {"tpm": 100_000}}
CUSTOMERS = {"acme": 8, "globex": 4, "initech": 2, "umbrella": 1}
POLICY = {
    "credits": {"token": {}},
    "plans": {
        "team": {
            "default": True,
            "entitlements": {"chat": {"limit": {"credit": "token", "value": 2_000_000, "reset": "monthly:1"}}},
        }
    },
}
_QUIET_BROWSER = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@contextmanager
def flower(env: dict[str, str], folder: Path, *options: str) -> Iterator[str]:
    """`tokenpace flower` on a free loopback port. Yields the quota page's address."""
    with flower_process(env, folder, *options) as (url, _):
        yield url


@contextmanager
def flower_process(env: dict[str, str], folder: Path, *options: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    command = [Path(sys.executable).with_name("tokenpace"), "flower", "--port", "0", *options]
    with (
        (folder / "flower.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"Flower ended at start-up:\n{Path(log.name).read_text()}")
            yield line.split()[-1], process
            process.terminate()
            process.wait(20)
        finally:
            process.kill()


@contextmanager
def browser_page(**options: object) -> Iterator[Page]:
    """A tab in the system's Chromium. `options` are those of Playwright's `new_page`."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET_BROWSER)
        yield browser.new_page(**options)
        browser.close()


def run(fleet: Fleet) -> None:
    rng = random.Random(7)

    def send(model: str) -> None:
        text = sample_text(rng, rng.choice(LANGUAGES), sample_size(rng)[0])
        [customer] = rng.choices(list(CUSTOMERS), list(CUSTOMERS.values()))
        fleet.infer.delay(text, model=model, customer=customer)

    for _ in range(4000):
        send(BUSY)
    fleet.add_workers()
    for second in range(0, 170, 2):
        send(QUIET)
        if second == 100:
            fleet.standin.fault("per_minute", model=BUSY)
        time.sleep(2)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder), persist=False) as redis,
        StandIn.launch(models=QUOTAS, latency_s=1.5, latency_per_token_s=0.02) as standin,
        Fleet(Path(folder), redis.url, standin, models=QUOTAS, **POLICY) as fleet,
    ):
        run(fleet)
        with flower(fleet.env, fleet.folder) as url, browser_page(viewport={"width": 1360, "height": 800}) as page:
            page.goto(url)
            page.wait_for_selector(".tp-model")
            page.screenshot(path=PICTURE, full_page=True)


if __name__ == "__main__":
    main()

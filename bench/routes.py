"""Two endpoints for one model: how full each gets, and how soon chat moves when the first goes down.

The quotas are 1M and 500,000 TPM, on a stand-in each, with two workers. A backlog from the trace fills both for three
minutes. Then the backlog is dropped, a chat customer sends ten calls a second, and the first stand-in fails in each way
in turn, the last of them by being killed. A wait is from `.delay()` to the receipt of the call that was answered.
"""

import os
import signal
import time

from bench import workload
from bench.fleet import LATENCY, MODEL, Fleet, fresh_fleet
from bench.report import data_parser, publish, table
from bench.servers import wait_for
from tokenpace.standin import StandIn, summarize

FIRST_TPM, SECOND_TPM, SECONDS = 1_000_000, 500_000, 180
OUTAGES = {"unavailable": "answers 503", "internal": "answers 500", "bad_key": "refuses the key", "": "is gone"}


def outage(fleet: Fleet, second: StandIn, fault: str) -> list[str]:
    wait_for(lambda: fleet.infer.delay("back?", lane="interactive").get(timeout=60)["endpoint"] == "gemini", 120)
    offset, asked = second.stats().arrivals, {}
    if fault:
        fleet.standin.fault(fault, times=None)
    else:
        assert fleet.standin.pid
        os.kill(fleet.standin.pid, signal.SIGKILL)
    for number in range(100):
        asked[f"chat {number}"] = time.time(), fleet.infer.delay(f"chat {number}", lane="interactive")
        time.sleep(0.1)
    failed = sum(not isinstance(job.get(timeout=60, propagate=False), dict) for _, job in asked.values())
    waits = [call.arrived_at - asked[call.prompt_start][0] for call in second.log(offset) if call.prompt_start in asked]
    if fault:
        fleet.standin.clear_faults()
    return [f"The first {OUTAGES[fault]}", f"longest wait {max(waits):.2f} s, {failed} of 100 failed"]


def main() -> None:
    args = data_parser(__doc__).parse_args()
    calls = workload.take_tokens(workload.calls(args.traces[0], args.text), 3.5 * (FIRST_TPM + SECOND_TPM))
    models = {MODEL: {"tpm": FIRST_TPM, "endpoints": {"second": {"tpm": SECOND_TPM}}}}
    with StandIn.launch(quota={"tpm": SECOND_TPM}, **LATENCY) as second:
        settings = {"models": models, "endpoints": {"second": {"base_url": second.url}}}
        with fresh_fleet({"quota": {"tpm": FIRST_TPM}, **LATENCY}, **settings) as (fleet, _):
            fleet.control.pause(MODEL)
            for standin in (fleet.standin, second):
                workload.register(standin, calls)
            for call in calls:
                fleet.infer.apply_async([call.prompt], {"lane": "bulk"}, ignore_result=True)
            fleet.add_workers(2)
            fleet.control.resume(MODEL)
            time.sleep(SECONDS + 3)
            fleet.app.flows.purge(fleet.settings.prefix)
            rows = []
            for name, standin, tpm in (("first", fleet.standin, FIRST_TPM), ("second", second, SECOND_TPM)):
                summary = summarize(standin.log(), tpm, SECONDS)
                rows.append([f"Quota used at the {name}", f"{summary.used:.1%}, with {summary.refused} 429s"])
            wait_for(fleet.settled)
            rows += [outage(fleet, second, fault) for fault in OUTAGES]
    publish("routes", table(["Measure", "Result"], rows))


if __name__ == "__main__":
    main()

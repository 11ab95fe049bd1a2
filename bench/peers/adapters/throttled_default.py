"""throttled-py's GCRA with its default burst, which is a whole minute's quota."""

from throttled import per_min

from bench.peers.adapters import Job, Sender
from bench.peers.adapters.throttled_gcra import connect_with


def connect(job: Job) -> Sender:
    return connect_with(job, per_min(job.limit))

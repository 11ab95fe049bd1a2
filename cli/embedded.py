"""The embedded stack: what a command needs to run everything on one machine."""

from tokenpace.cli.embedded_redis import redis_for
from tokenpace.cli.processes import flower_process, worker_process

__all__ = ["flower_process", "redis_for", "worker_process"]

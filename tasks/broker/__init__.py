"""How `infer` messages lie in Redis, how a worker takes them, and all that relies on the internals of Celery and kombu.

`pyproject.toml` bounds both to one minor version, and tests/broker/test_contracts.py checks what is relied on.
"""

from tokenpace.tasks.broker.flows import Census, Flow, Flows, WorkerReport
from tokenpace.tasks.broker.inbox import Delivery, Inbox

__all__ = ["Census", "Delivery", "Flow", "Flows", "Inbox", "WorkerReport"]

"""How `infer` messages lie in the Redis broker, and how a worker takes them."""

from tokenpace.tasks.broker.flows import Census, Flow, Flows, WorkerReport
from tokenpace.tasks.broker.inbox import Delivery, Inbox

__all__ = ["Census", "Delivery", "Flow", "Flows", "Inbox", "WorkerReport"]

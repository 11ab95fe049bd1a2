"""The gate that protects the provider's quota."""

from tokenpace.limiter.pacer.booking import LANES, Answer, Blame, Booking, KindWait, Outlook, Pushback, Suspects, Worker
from tokenpace.limiter.pacer.control import HistoryPoint, PacerControl, PacerView
from tokenpace.limiter.pacer.pacer import Pacer
from tokenpace.limiter.pacer.quota import QuotaId, quota_of

__all__ = [
    "LANES",
    "Answer",
    "Blame",
    "Booking",
    "HistoryPoint",
    "KindWait",
    "Outlook",
    "Pacer",
    "PacerControl",
    "PacerView",
    "Pushback",
    "QuotaId",
    "Suspects",
    "Worker",
    "quota_of",
]

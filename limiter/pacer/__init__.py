"""The gate that protects the provider's quota."""

from tokenpace.limiter.pacer.booking import LANES, Answer, Booking, EarlierRefusal, KindWait, Outlook, Pushback
from tokenpace.limiter.pacer.control import HistoryPoint, PacerControl, PacerView
from tokenpace.limiter.pacer.pacer import Pacer
from tokenpace.limiter.pacer.quota import QuotaId, quota_of

__all__ = [
    "LANES",
    "Answer",
    "Booking",
    "EarlierRefusal",
    "HistoryPoint",
    "KindWait",
    "Outlook",
    "Pacer",
    "PacerControl",
    "PacerView",
    "Pushback",
    "QuotaId",
    "quota_of",
]

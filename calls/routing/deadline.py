"""A call with a deadline goes on the flex tier, at half the price, for as long as that is safe."""

from typing import NamedTuple

# Kept for the standard call itself, and its retries.
_MARGIN_SHARE, _LONGEST_MARGIN_S = 0.25, 1200.0
_BACKLOG_MARGIN = 1.5


class Deadline(NamedTuple):
    # By the runtime's clock.
    at: float
    whole_s: float
    # How many calls the quota must serve before the last of those that are queued with this one has gone.
    backlog: int = 1

    def slack_s(self, now: float, call_s: float) -> float:
        """How much longer flex may be tried. `call_s` is the time that one such call takes of the quota."""
        margin_s = min(_MARGIN_SHARE * self.whole_s, _LONGEST_MARGIN_S)
        return self.at - now - margin_s - _BACKLOG_MARGIN * self.backlog * call_s

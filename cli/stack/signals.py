"""Turns Ctrl-C, TERM and a closed terminal into a flag, so that none can cut a start or a clean-up in half."""

import signal
import time


class StopSignal:
    """Records a request to stop. With `can_force`, Ctrl-C after the first signal raises KeyboardInterrupt."""

    def __init__(self, *, can_force: bool = False) -> None:
        # Not a threading.Event, whose lock the interrupted code may be holding.
        self.is_set = False
        self._can_force = can_force
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)
        # nohup asks for a closed terminal to be ignored.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self._handle)

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.is_set and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.is_set

    def _handle(self, number: int, _frame: object) -> None:
        if self.is_set and self._can_force and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.is_set = True

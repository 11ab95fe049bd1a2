"""Getting Vertex's access token within a call's deadline. Google's libraries would wait for minutes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

import google.auth.exceptions


class TokenSource:
    """One refresh runs at a time, in a thread of its own, and each call waits for it only as long as it may."""

    def __init__(
        self, current: Callable[[], str | None], refresh: Callable[[], str], left_s: Callable[[], float]
    ) -> None:
        self._current, self._refresh, self._left_s = current, refresh, left_s
        self._lock = threading.Lock()
        self._refreshing: Future[str] | None = None

    def token(self) -> str:
        if token := self._current():
            return token
        with self._lock:
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = Future()
                threading.Thread(target=self._run, args=[self._refreshing], name="tokenpace-token", daemon=True).start()
            refreshing = self._refreshing
        if not wait([refreshing], self._left_s()).done:
            raise google.auth.exceptions.TransportError(  # type: ignore[no-untyped-call]
                "the credentials were not refreshed within call_timeout"
            )
        return refreshing.result()

    def _run(self, refreshing: Future[str]) -> None:
        try:
            refreshing.set_result(self._refresh())
        except Exception as error:  # noqa: BLE001 - each waiting call raises it
            refreshing.set_exception(error)

"""Which servers' answers a run may take for its own. The same request means something else at another server."""

import ipaddress
from urllib.parse import urlsplit

_ASK_TIMEOUT_S = 5.0


class Servers:
    """Judges which servers count as the one that the run sends to. `current` is that one's `Endpoint.server`."""

    def __init__(self, current: str) -> None:
        self.current = current
        self._verdicts = {current: True}
        self._is_standin: bool | None = None

    def matches(self, server: str | None) -> bool:
        """Whether an answer from this server counts.

        A line with no server counts, and a restarted stand-in may have another port.
        """
        if server is None:
            return True
        if server not in self._verdicts:
            self._verdicts[server] = _differ_in_loopback_port(server, self.current) and self._is_current_a_standin()
        return self._verdicts[server]

    def _is_current_a_standin(self) -> bool:
        """Whether the run sends to a stand-in.

        A port on loopback may as well be a proxy or a tunnel to the provider, and only the server can tell.
        """
        import httpx2

        if self._is_standin is None:
            try:
                reply = httpx2.post(f"{self.current}/_standin/stats", timeout=_ASK_TIMEOUT_S, trust_env=False)
                self._is_standin = reply.is_success and '"peak_in_flight"' in reply.text
            except httpx2.HTTPError:
                self._is_standin = False
        return self._is_standin


def _differ_in_loopback_port(one: str, other: str) -> bool:
    try:
        first, second = ((url.scheme, url.hostname or "", url.path) for url in map(urlsplit, (one, other)))
        return first == second and (first[1] == "localhost" or ipaddress.ip_address(first[1]).is_loopback)
    except ValueError:
        return False

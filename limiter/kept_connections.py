"""Running a script on a connection that is kept for that.

The redis package's client checks a connection out of its pool and in again for each command, and reports on it. That
costs about as much as a short script does.
"""

from collections import deque
from typing import Any

import hiredis
import redis

from tokenpace.limiter.forks import reset_after_fork

# The rest of the pool is left to other commands.
_MOST_KEPT = 8


class KeptConnections:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._idle: deque[Any] = deque()
        reset_after_fork(self._forget)

    def execute(self, *command: Any) -> bytes:
        """Every script is safe to repeat, so a connection that dropped is worth one more try."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._pool.get_connection()
        packed = [hiredis.pack_command(command)]
        try:
            try:
                return _exchange(connection, packed)
            except redis.ConnectionError:
                return _exchange(connection, packed)
        finally:
            if len(self._idle) < _MOST_KEPT:
                self._idle.append(connection)
            else:
                self._pool.release(connection)

    def _forget(self) -> None:
        self._idle = deque()


def _exchange(connection: Any, packed: list[bytes]) -> bytes:
    try:
        connection.send_packed_command(packed)
        reply: bytes = connection.read_response(disable_decoding=True)
    except redis.ResponseError:
        raise
    except BaseException:
        # The next command must not read this one's reply.
        connection.disconnect()
        raise
    return reply

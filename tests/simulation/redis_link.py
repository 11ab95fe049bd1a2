"""The simulation's link to a real Redis: delays, lost replies, outages, and keys that expire on virtual time."""

import asyncio
import contextvars
import math
import re
import time

import redis

from tests.simulation.world import PROCESS
from tokenpace.limiter.store.connections import Connections
from tokenpace.limiter.store.scripts import pack

# Rounding up to whole seconds takes out the little real time that has passed since the last run.
_AGE_KEYS = """
for _, key in ipairs(redis.call('KEYS', '*')) do
  local left_ms = redis.call('PTTL', key)
  if left_ms > 0 then redis.call('EXPIRE', key, math.ceil(left_ms / 1000) - 1) end
end
"""
# The end of a script's first argument (see chain.lua), in MessagePack: false, and then the time.
_TOLD_TIME = re.compile(rb"(\A\*\d+\r\n\$7\r\nEVALSHA.{0,140}?\xc2)\xcf.{8}\r\n", re.DOTALL)
_POLL_S = 0.25
_LOADED = set()


class RedisLink:
    """The faults concern the product's processes. The auditor, which is no process, has a sound link."""

    def __init__(self, world, url):
        self.world, self.client = world, redis.Redis.from_url(url, protocol=2)
        self.away_until = self.lossy_until = -math.inf

    async def age_keys(self):
        while True:
            await asyncio.sleep(1)
            self.client.eval(_AGE_KEYS, 0)

    def before_send(self, connection, packed):
        """Gives the bytes to send. A script is told the time at which it runs, as Redis's clock would have it."""
        if PROCESS.get() and self.world.now < self.away_until:
            connection.disconnect()
            raise redis.ConnectionError("Redis is away")
        now = pack(round(time.time() * 1e6))
        return [_TOLD_TIME.sub(lambda found: found[1] + now + b"\r\n", b"".join(packed), count=1)]

    def after_reply(self, connection):
        if PROCESS.get() and self.world.now < self.lossy_until and self.world.dice.random() < 0.3:
            connection.disconnect()
            self.world.now += 1e-5
            raise redis.ConnectionError("the reply was lost")

    def loaded(self, script):
        """Otherwise a seed's course would depend on which scripts the earlier seeds had left in Redis."""
        if script.digest not in _LOADED:
            _LOADED.add(contextvars.Context().run(self.client.script_load, script.source))
        return script

    def delay(self):
        return asyncio.sleep(self.world.dice.expovariate(1000))


class AsyncConnections:
    """Stands in for the product's class. A command runs at one moment of virtual time, between two delays."""

    def __init__(self, link, settings, timeout_s):
        self._link, self._connections, self.client = link, Connections(settings, timeout_s), self

    async def _run(self, command, *args, **options):
        await self._link.delay()
        try:
            return command(*args, **options)
        finally:
            await self._link.delay()

    def execute(self, *command):
        return self._run(self._connections.execute, *command)

    def __getattr__(self, name):
        return lambda *args, **options: self._run(getattr(self._connections.client, name), *args, **options)

    async def brpop(self, keys, _timeout_s):
        """Workers also poll, so a bell that is heard late costs them little."""
        await asyncio.sleep(4 * _POLL_S)
        return self._connections.client.rpop(keys[0])

    def pipeline(self):
        pipeline = self._connections.client.pipeline()
        execute, pipeline.execute = pipeline.execute, lambda: self._run(execute)
        return pipeline

    def pubsub(self):
        return _LostNotices()


class _LostNotices:
    """A subscription that loses every notice, as a failover can. Waiters then find their results by looking."""

    subscribed = True

    async def get_message(self, timeout):
        await asyncio.sleep(_POLL_S)

    async def subscribe(self, *_channels):
        pass

    unsubscribe = aclose = subscribe

"""A node's link: an uplink and a downlink that all of its messages share."""

import asyncio
import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass


@dataclass
class Link:
    """Each direction is one queue."""

    up: float = 1e6  # bytes a second
    down: float = 1e6
    _up_free: float = 0
    _down_free: float = 0

    def carry(self, size, receiver, now):
        """When the last byte arrives. Small messages pass bulk data, as the uplink's window lets them."""
        if not size:
            return now
        start = max(now, self._up_free)
        self._up_free = start + size / self.up
        receiver._down_free = max(now, receiver._down_free) + size / receiver.down
        return max(self._up_free, receiver._down_free)

    def was_full(self, now):
        return self._up_free > now + 1


class FairLink:
    """An uplink that its flows share evenly, as frames do. Each flow sends one message at a time."""

    def __init__(self, up, down):
        self.up, self.down = up, down
        self.busy_seconds = 0
        self._turns = defaultdict(asyncio.Lock)
        self._ends, self._order = [], itertools.count()
        self._served = self._since = self._down_free = 0  # bytes that each flow has been served
        self._timer = None

    async def send(self, size, receiver, flow):
        """Returns when the last byte has left, with the seconds for which the receiver's downlink then holds it."""
        loop = asyncio.get_running_loop()
        async with self._turns[flow]:
            self._advance(loop.time())
            receiver._down_free = arrival = max(loop.time(), receiver._down_free) + size / receiver.down
            heapq.heappush(self._ends, (self._served + size, next(self._order), sent := loop.create_future()))
            self._schedule(loop)
            await sent
        return max(0, arrival - loop.time())

    def _advance(self, now):
        if self._ends:
            self._served += (now - self._since) * self.up / len(self._ends)
            self.busy_seconds += now - self._since
        self._since = now

    def _schedule(self, loop):
        if self._timer:
            self._timer.cancel()
        if self._ends:
            seconds = max(0, self._ends[0][0] - self._served) * len(self._ends) / self.up
            self._timer = loop.call_later(seconds, self._finish, loop)

    def _finish(self, loop):
        self._advance(loop.time())
        sent = heapq.heappop(self._ends)[2]
        if not sent.done():
            sent.set_result(None)
        self._schedule(loop)

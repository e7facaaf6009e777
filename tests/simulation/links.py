"""A node's link: an uplink and a downlink that all of its messages share, each a queue."""

from dataclasses import dataclass


@dataclass
class Link:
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

"""The heartbeats that a node knows, its own among them. No I/O: the roster fills it, or a simulation does."""

from typing import Any

from swarm_node.aio import Signal, now
from swarm_node.config.run import Run
from swarm_node.net.access import Orders
from swarm_node.roster.heartbeat import Heartbeat, Holding
from swarm_node.roster.view import View

_UNFETCHABLE_SECONDS = 15


class Board:
    def __init__(self, run: Run, me: str, beat: Heartbeat, orders: Orders) -> None:
        self.run = run
        self.me = me
        self.changed = Signal()
        self.news = Signal()  # changes of ours that should not wait for the next heartbeat
        self.news_count = 0
        self._orders = orders
        self._beats = {me: beat}
        self._unfetchable: dict[str, float] = {}
        self._view: View | None = None

    @property
    def own(self) -> Heartbeat:
        return self._beats[self.me]

    @property
    def view(self) -> View:
        if self._unfetchable and min(self._unfetchable.values()) < now():
            self._unfetchable = {hash_: until for hash_, until in self._unfetchable.items() if until >= now()}
            self._view = None
        if self._view is None:
            self._view = View(self.run, dict(self._beats), self._orders, set(self._unfetchable))
        return self._view

    def _touch(self) -> None:
        self._view = None
        self.changed.notify()

    def update(self, urgent: bool = False, **fields: Any) -> None:
        self._beats[self.me] = self.own.model_copy(update={**fields, "sequence": self.own.sequence + 1})
        self._touch()
        if urgent:
            self.news_count += 1
            self.news.notify()

    def hold(self, stage: int, holding: Holding | None) -> None:
        before = self.own.holdings.get(stage)
        if holding is None:
            if before:
                self.update(True, holdings={other: held for other, held in self.own.holdings.items() if other != stage})
        elif holding != before:
            urgent = before is None or (before.tip.hash, before.ready) != (holding.tip.hash, holding.ready)
            highest = max(self.own.round, holding.tip.round)
            self.update(urgent, holdings=self.own.holdings | {stage: holding}, round=highest)

    def hear(self, peer: str, beat: Heartbeat) -> None:
        known = self._beats.get(peer)
        if known is None or known.boot != beat.boot or known.sequence < beat.sequence:
            self._beats[peer] = beat
            if beat.round > self.own.round:
                self.update(round=beat.round)
            self._touch()

    def lose(self, peer: str) -> None:
        if self._beats.pop(peer, None):
            self._touch()

    def follow(self, orders: Orders) -> None:
        self._orders = orders
        self.update(True, orders=orders.sequence)

    def pass_over(self, hash_: str) -> None:
        """Leave a commit that we failed to fetch out of the running for a while."""
        self._unfetchable[hash_] = now() + _UNFETCHABLE_SECONDS
        self._touch()

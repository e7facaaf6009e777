"""Which rows a first-stage host reads. Hosts claim one pass over one shard at a time, so none reads another's."""

import random
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from swarm_node import aio
from swarm_node.config.run import Run
from swarm_node.data.shards import read_rows
from swarm_node.file_cache import FileCache
from swarm_node.roster.board import Board
from swarm_node.transfer import Unavailable

_RETRY_SECONDS = 20


def reading_order(run: Run, positions: Mapping[int, int], salt: str) -> list[int]:
    """Shards with the fewest passes first, begun ones before others, and otherwise in an order of our own."""
    shards = list(range(len(run.data.train)))
    random.Random(salt).shuffle(shards)

    def wear(shard: int) -> tuple[int, bool]:
        passes, rest = divmod(positions.get(shard, 0), run.data.train[shard].sequences)
        return passes, rest == 0

    return sorted(shards, key=wear)


@dataclass
class _Claim:
    shard: int
    position: int
    end: int
    rows: np.ndarray


class Reader:
    def __init__(self, board: Board, cache: FileCache) -> None:
        self.starved = False
        self._board = board
        self._cache = cache
        self._run = board.run
        self._claims: deque[_Claim] = deque()
        self._read: dict[int, int] = {}
        self._committed: Mapping[int, int] = {}
        self._era = 0
        self._missing: dict[int, float] = {}
        self._changed = aio.Signal()

    def follow(self, committed: Mapping[int, int], era: int) -> None:
        self._committed = committed
        if era != self._era:
            self._era, self._read = era, {}

    def positions(self) -> dict[int, int]:
        """How far we have read beyond the last commit."""
        self._read = {shard: row for shard, row in self._read.items() if row > self._committed.get(shard, 0)}
        return dict(self._read)

    def order(self) -> list[int]:
        return reading_order(self._run, self._taken(), self._board.me)

    def _taken(self) -> dict[int, int]:
        taken = dict(self._committed)
        for claims in (self._read, *(beat.claims for beat in self._board.view.beats.values())):
            taken |= {shard: max(row, taken.get(shard, 0)) for shard, row in claims.items()}
        return taken

    def _announce(self) -> None:
        self._board.local.claim(self.positions() | {claim.shard: claim.end for claim in self._claims})

    async def keep_supplied(self) -> None:
        """Hold two claims, so that the next shard is at hand when this one ends."""
        try:
            while True:
                if len(self._claims) < 2 and await self._claim():
                    self._changed.notify()
                else:
                    self.starved = not self._claims
                    await self._changed.wait(1)
        finally:
            self._claims.clear()
            self._board.local.claim({})

    async def _claim(self) -> bool:
        order, files = self.order(), self._cache.files
        reachable = [shard for shard in order[:8] if self._missing.get(shard, 0) < aio.now()]
        for shard in reachable[:3] + [s for s in order if files.has(self._run.data.train[s].blob)][:1]:
            spec = self._run.data.train[shard]
            try:
                rows = await self._cache.rows(spec.blob)
            except (Unavailable, OSError):
                self._missing[shard] = aio.now() + _RETRY_SECONDS
                continue
            position = self._taken().get(shard, 0)
            self._claims.append(_Claim(shard, position, (position // spec.sequences + 1) * spec.sequences, rows))
            self.starved = False
            self._announce()
            return True
        return False

    def _is_contested(self, claim: _Claim) -> bool:
        """Two hosts can claim the same pass before they hear of each other. The lower id keeps it."""
        beats = self._board.view.beats
        return any(peer < self._board.me and beat.claims.get(claim.shard) == claim.end for peer, beat in beats.items())

    async def take(self, count: int) -> np.ndarray:
        parts = []
        while count:
            while not self._claims:
                await self._changed.wait(1)
            claim = self._claims[0]
            if size := 0 if self._is_contested(claim) else min(count, claim.end - claim.position):
                parts.append(read_rows(claim.rows, self._run.config.seed, claim.shard, claim.position, size))
                claim.position += size
                self._read[claim.shard] = max(claim.position, self._read.get(claim.shard, 0))
                count -= size
            if size == 0 or claim.position == claim.end:
                self._claims.popleft()
                self._changed.notify()
        return np.concatenate(parts)

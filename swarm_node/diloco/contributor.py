"""A replica's side of an outer step: its offer, its slice of the mean, and moving its weights to the new commit."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from swarm_node import aio
from swarm_node.blobs import Blob
from swarm_node.diloco.arithmetic import Arithmetic, BadContribution
from swarm_node.diloco.context import Context
from swarm_node.diloco.messages import Offer, Part, Plan, Reduced
from swarm_node.errors import BadData
from swarm_node.net.rpc import CallFailed, Refused
from swarm_node.store.commit import Commit

log = logging.getLogger(__name__)


class Trainable(Protocol):
    @property
    def tokens(self) -> int: ...

    @property
    def steps(self) -> int: ...

    async def snapshot(self) -> tuple[np.ndarray, int, int]:
        """A copy of the weights, with the tokens and steps so far."""

    async def shift(self, change: np.ndarray) -> None: ...

    async def reset(self, weights: np.ndarray) -> None: ...


@dataclass
class _Offered:
    offer: Offer
    snapshot: np.ndarray
    tokens: int
    steps: int


class Contributor:
    def __init__(
        self, context: Context, stage: int, replica: Trainable, positions: Callable[[], dict[int, int]]
    ) -> None:
        self.commit: Commit | None = None
        self._context = context
        self._stage = stage
        self._replica = replica
        self._positions = positions
        self._sums = Arithmetic(context.board.run, stage, context.store.blobs)
        self._residual = np.zeros(self._sums.size, np.float32)
        self._offered: _Offered | None = None
        self._reduced: dict[Blob, tuple[range, np.ndarray]] = {}
        self._counted = (0, 0)
        self._withdrawn = 0  # tokens given up since the last commit
        self._lock = asyncio.Lock()

    @property
    def tokens(self) -> int:
        return max(0, self._replica.tokens - self._counted[0])

    @property
    def steps(self) -> int:
        return max(0, self._replica.steps - self._counted[1])

    def _check_parent(self, parent: str) -> Commit:
        if self.commit is None or self.commit.hash != parent:
            raise Refused("it is at another commit")
        return self.commit

    async def offer(self, parent: str) -> Offer:
        async with self._lock:
            commit = self._check_parent(parent)
            if self._offered is None or self._offered.offer.blob is None:
                snapshot, tokens, steps = await self._replica.snapshot()
                if not await asyncio.to_thread(lambda: np.isfinite(snapshot).all()):
                    log.warning("Stage %d: our weights are not finite; going back to the last commit.", self._stage)
                    self._withdrawn += await self._reset(commit)
                    self.release()
                    return Offer()
                offer = Offer()
                if tokens > self._counted[0]:
                    state = commit.header.state
                    blob = await asyncio.to_thread(self._sums.write_offer, state, snapshot, self._residual)
                    offer = Offer(blob=blob, tokens=tokens - self._counted[0], positions=self._positions())
                self._offered = _Offered(offer, snapshot, tokens, steps)
            return self._offered.offer

    async def reduce(self, plan: Plan) -> Reduced:
        self._check_parent(plan.parent)
        if not plan.index < plan.count <= len(self._sums.pieces):
            raise Refused("no such slice")
        if len(plan.parts) * self._sums.encoded_size(plan.index, plan.count) > 4 * self._sums.encoded_size() + (
            1 << 28
        ):
            raise Refused("the slice is too large")
        share = self._sums.share(plan.index, plan.count)
        try:
            parts = await aio.every(self._collect(peer, part, share) for peer, part in plan.parts.items())
            tokens = {peer: part.tokens for peer, part in plan.parts.items()}
            blob, flagged, leftover = await asyncio.to_thread(self._sums.reduce, share, dict(parts), tokens)
        except BadContribution as error:
            return Reduced(failed=error.peer)
        self._reduced[blob] = share, leftover
        if len(self._reduced) > 4:
            self._retire(next(iter(self._reduced)))
        return Reduced(blob=blob, flagged=flagged)

    async def _collect(self, peer: str, part: Part, share: range) -> tuple[str, bytes | bytearray]:
        start, stop = self._sums.byte_range(share)
        try:
            if peer == self._context.board.me:
                return peer, await asyncio.to_thread(self._context.store.blobs.read, part.blob, start, stop - start)
            return peer, await self._context.transfer.read_range(peer, part.blob, start, stop)
        except (CallFailed, OSError) as error:
            raise BadContribution(peer) from error

    def _retire(self, blob: Blob) -> None:
        self._reduced.pop(blob, None)
        self._context.store.note(self._stage, blob)

    def release(self) -> None:
        """Let go of this round's blobs. Those that a commit names stay on disk."""
        for blob in list(self._reduced):
            self._retire(blob)
        if self._offered and self._offered.offer.blob:
            self._retire(self._offered.offer.blob)
        self._offered = None

    async def start_again(self) -> None:
        """After a round that came to nothing, withdraw an offer that nobody can use."""
        async with self._lock:
            if self._offered and self._offered.offer.blob and self.commit:
                self._withdrawn += await self._reset(self.commit)
            self.release()

    async def _reset(self, commit: Commit) -> int:
        await self._replica.reset(await asyncio.to_thread(self._sums.state(commit.header.state).all_weights))
        discarded = self.tokens
        self._counted = self._replica.tokens, self._replica.steps
        self._residual = np.zeros(self._sums.size, np.float32)
        return discarded

    async def settle(self, new: Commit) -> int:
        """Move the replica to a commit, keeping what it has learnt since its offer. Returns the tokens discarded."""
        async with self._lock:
            old, offered = self.commit, self._offered
            step = next((c for c in self._context.store.ancestry(new) if old and c.header.parent == old.hash), None)
            accepted = step is not None and offered is not None and self._accepted(step, offered.offer)
            if accepted:
                assert old and step and offered
                await self._book(old, step, offered)
            discarded = 0
            if old and offered and accepted and step == new:
                await self._replica.shift(await asyncio.to_thread(self._change, new, offered.snapshot))
            elif old and (new.header.parent == old.header.parent or step == new) and self._may_keep(old, new):
                if new.header.state != old.header.state:
                    before = await asyncio.to_thread(self._sums.state(old.header.state).all_weights)
                    await self._replica.shift(await asyncio.to_thread(self._change, new, before))
            else:
                discarded = await self._reset(new)
            if old and step is None:  # the other side of a fork, or a rollback
                me = self._context.board.me
                discarded += max(0, old.header.credits.get(me, 0) - new.header.credits.get(me, 0))
            self.release()
            self.commit = new
            discarded, self._withdrawn = discarded + self._withdrawn, 0
            return discarded

    def _may_keep(self, old: Commit, new: Commit) -> bool:
        """Work that is not in `new` is kept only if `new` is a rival of `old`, or has moved nothing."""
        if new.header.era != old.header.era or not self._context.store.is_whole(old):
            return False
        if new.header.parent == old.header.parent:
            return True
        return new.header.state == old.header.state and self._offered is None

    def _accepted(self, step: Commit, offer: Offer) -> bool:
        mine = step.header.contributions.get(self._context.board.me)
        return offer.blob is None or (mine is not None and mine.offer == offer.blob.digest)

    async def _book(self, old: Commit, step: Commit, offered: _Offered) -> None:
        if offered.offer.blob:
            state, blob = old.header.state, offered.offer.blob
            with contextlib.suppress(OSError, BadData):  # a damaged file costs one residual, and must not block us
                await asyncio.to_thread(self._sums.advance_residual, state, offered.snapshot, self._residual, blob)
        for part in step.header.slices:
            if part.blob in self._reduced:
                self._sums.owe(*self._reduced[part.blob])
        self._counted = offered.tokens, offered.steps

    def _change(self, new: Commit, before: np.ndarray) -> np.ndarray:
        state = self._sums.state(new.header.state)
        for piece in self._sums.pieces:
            np.subtract(state.weights(piece), before[piece], out=before[piece])
        return before

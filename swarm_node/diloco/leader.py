"""The leader's side of an outer step: collect offers, have their mean made in slices, and write the commit.

Nothing changes anywhere until the commit exists, so the leader or anyone else may die at any point. The other
replicas then take the commit up as they would any other, and check it by working it out themselves.
"""

import asyncio
import logging
from collections import Counter

from swarm_node import aio
from swarm_node.diloco import rules
from swarm_node.diloco.arithmetic import Arithmetic, BadSlice
from swarm_node.diloco.context import Context, seconds_to_move
from swarm_node.diloco.contributor import Contributor
from swarm_node.diloco.messages import MAX_GROUP, OFFER, REDUCE, Offer, OfferRequest, Part, Plan, Reduced
from swarm_node.errors import BadData
from swarm_node.net.rpc import CallFailed
from swarm_node.store.commit import Anchor, Commit, Contribution, Slice, child
from swarm_node.transfer import READ_DELTA, Unavailable

log = logging.getLogger(__name__)

_ELEMENTS_A_SECOND = 5e6  # far below what any machine encodes


class _Failed(Exception):
    def __init__(self, peers: set[str]) -> None:
        self.peers = peers


class Leader:
    def __init__(self, context: Context, own: Contributor, parent: Commit) -> None:
        self._context = context
        self._me = context.board.me
        self._own = own
        self._parent = parent
        self._stage = parent.header.stage
        self._sums = Arithmetic(context.board.run, self._stage, context.store.blobs)

    async def lead(self, group: list[str], anchor: Anchor | None) -> Commit | None:
        """The next commit, with its state in the store. Each failed attempt is retried without a failed peer."""
        offers = await self._collect_offers(group[:MAX_GROUP])
        claims = {peer: offer.tokens for peer, offer in offers.items() if offer.blob}
        tokens = self._context.board.view.credible(self._stage, claims)
        flagged = {peer for peer in claims if tokens[peer] < claims[peer]}
        parts = {p: Part(blob=offer.blob, tokens=tokens[p]) for p, offer in offers.items() if offer.blob and tokens[p]}
        avoided = rules.offenders(self._context.store.ancestry(self._parent)) - {self._me}
        owners = sorted(offers.keys() - avoided)
        while not self._overtaken():
            try:
                slices, suspects = await self._reduce(parts, owners)
                await self._gather(slices)
                # Work that was left out of the mean must not use up the run's tokens, or earn credit.
                counted = {peer: part for peer, part in parts.items() if peer not in suspects}
                return await self._commit(anchor, slices, counted, offers, flagged | suspects)
            except _Failed as failure:
                log.debug("stage %d: trying the outer step again without %s", self._stage, failure.peers)
                if not failure.peers & (parts.keys() | set(owners)):
                    break
                flagged |= failure.peers & self._context.board.view.beats.keys()
                parts = {peer: part for peer, part in parts.items() if peer not in failure.peers}
                owners = [peer for peer in owners if peer not in failure.peers]
        return None

    def _overtaken(self) -> bool:
        best = self._context.board.view.best[self._stage]
        return best is not None and best.rank > self._parent.tip.rank

    async def _collect_offers(self, group: list[str]) -> dict[str, Offer]:
        async def ask(peer: str) -> Offer | None:
            request = OfferRequest(stage=self._stage, parent=self._parent.hash)
            try:
                if peer == self._me:
                    return await self._own.offer(self._parent.hash)
                offer = await self._context.calls.call(peer, OFFER, request, 60 + self._sums.size / _ELEMENTS_A_SECOND)
            except CallFailed as error:
                log.debug("stage %d: no offer: %s", self._stage, error)
                return None
            shards = len(self._context.board.run.data.train)
            sound = offer.blob is None or offer.blob.size == self._sums.encoded_size()
            return offer if sound and offer.tokens < 1 << 50 and all(s < shards for s in offer.positions) else None

        offers = await aio.every(map(ask, group))
        return {peer: offer for peer, offer in zip(group, offers, strict=True) if offer}

    async def _reduce(self, parts: dict[str, Part], owners: list[str]) -> tuple[list[Slice], set[str]]:
        if len(parts) <= 1:  # a single delta is its own mean, and is not quantised twice
            return [Slice(blob=part.blob, owner=peer) for peer, part in parts.items()], set()
        owners = owners[: len(self._sums.pieces)] or [self._me]

        async def ask(index: int, owner: str) -> Reduced:
            plan = Plan(stage=self._stage, parent=self._parent.hash, parts=parts, index=index, count=len(owners))
            try:
                if owner == self._me:
                    return await self._own.reduce(plan)
                reply = await self._context.calls.call(owner, REDUCE, plan, seconds_to_move(self._sums.encoded_size()))
            except CallFailed:
                return Reduced(failed=owner)
            if reply.blob and reply.blob.size == self._sums.encoded_size(index, len(owners)):
                return reply
            return Reduced(failed=reply.failed if reply.failed in parts else owner)

        replies = dict(zip(owners, await aio.every(ask(*pair) for pair in enumerate(owners)), strict=True))
        blamed = {owner: reply.failed or owner for owner, reply in replies.items() if reply.blob is None}
        if blamed.get(self._me) == self._me:
            raise _Failed({self._me})
        if blamed:  # we can read our own part, so whoever cannot is the one with the fault
            raise _Failed({owner if peer == self._me else peer for owner, peer in blamed.items()})
        votes = Counter(peer for reply in replies.values() for peer in set(reply.flagged) & parts.keys())
        slices = [Slice(blob=reply.blob, owner=owner) for owner, reply in replies.items() if reply.blob]
        return slices, {peer for peer, count in votes.items() if 2 * count > len(owners)}

    async def _gather(self, slices: list[Slice]) -> None:
        async def fetch(part: Slice) -> None:
            if not self._context.store.blobs.has(part.blob):
                self._context.store.note(self._stage, part.blob)
            try:
                await self._context.transfer.fetch(self._context.store.blobs, part.blob, [part.owner], READ_DELTA)
            except Unavailable as error:
                raise _Failed({part.owner}) from error

        await aio.every(map(fetch, slices))

    async def _commit(
        self,
        anchor: Anchor | None,
        slices: list[Slice],
        parts: dict[str, Part],
        offers: dict[str, Offer],
        flagged: set[str],
    ) -> Commit | None:
        if anchor is None and not parts:
            return None
        try:
            state = await asyncio.to_thread(self._sums.apply, self._parent.header.state, [s.blob for s in slices])
        except BadData as error:
            raise _Failed({slices[error.index].owner} if isinstance(error, BadSlice) else set(parts)) from error
        self._context.store.note(self._stage, state)
        positions: dict[int, int] = {}
        for peer in parts:
            positions |= {shard: max(row, positions.get(shard, 0)) for shard, row in offers[peer].positions.items()}
        contributions = {peer: Contribution(offer=part.blob.digest, tokens=part.tokens) for peer, part in parts.items()}
        return child(self._parent, anchor, state, slices, contributions, sorted(flagged), positions)

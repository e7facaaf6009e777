"""The leader's side of an outer step: collect offers, have their mean made in slices, and write the commit.

Nothing changes anywhere until the commit exists, so the leader or anyone else may die at any point. The others then
take the commit up as they would any other, and check it by working it out themselves.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

from swarm_node import aio, timing
from swarm_node.diloco import rules
from swarm_node.diloco.arithmetic import BadSlice
from swarm_node.diloco.context import Context
from swarm_node.diloco.draft import Draft, after_failures, first_draft
from swarm_node.diloco.messages import OFFER, REDUCE, Deltas, OfferRequest, Part, Plan, Reduced
from swarm_node.diloco.reducer import Reducer
from swarm_node.errors import BadData
from swarm_node.net.rpc import CallFailed
from swarm_node.store.commit import Anchor, Commit, Contribution, Slice, child
from swarm_node.store.deltas import Delta
from swarm_node.store.scratch import Scratch
from swarm_node.transfer import READ_DELTA, Unavailable

log = logging.getLogger(__name__)


class _Setback(Exception):
    """The attempt has failed, and this draft is worth the next."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft


class Leader:
    def __init__(
        self, context: Context, parent: Commit, own_offer: Callable[[OfferRequest], Awaitable[Deltas]], reducer: Reducer
    ) -> None:
        self._context = context
        self._board = context.board
        self._me = context.board.me
        self._parent = parent
        self._own_offer = own_offer
        self._reducer = reducer
        self._stage = parent.header.stage
        self._sums = context.sums(self._stage, parent.tip.anchor.amendment)
        self._advances = 0
        self._fetched_before = context.transfer.bytes_fetched

    @property
    def progress(self) -> int:
        """It rises for as long as the outer step gets anywhere."""
        return self._advances + self._context.transfer.bytes_fetched - self._fetched_before

    async def lead(self, anchor: Anchor | None) -> Commit | None:
        """The next commit, with its state in the store. Each attempt after the first has fewer peers in it."""
        offers = await self._collect_offers()
        avoided = rules.offenders(self._context.store.ancestry(self._parent))
        pieces, codec = len(self._sums.pieces), self._sums.codec
        draft = first_draft(self._board.view, self._me, self._parent, offers, avoided, pieces, codec)
        while not self._is_overtaken():
            self._advances += 1
            try:
                averaged = await aio.first(self._average(draft), self._watch(draft))
                return averaged and await self._commit(anchor, draft, *averaged)
            except _Setback as setback:
                if setback.draft == draft:
                    break
                draft = setback.draft
                log.debug("stage %d: trying again with %s, owners %s", self._stage, list(draft.parts), draft.owners)
        return None

    def _is_overtaken(self) -> bool:
        best = self._board.view.best[self._stage]
        return best is not None and best.rank > self._parent.tip.rank

    async def _watch(self, draft: Draft) -> None:
        """Ends an attempt that has become pointless, or that a thin link, only now measured, would hold up."""
        while not self._is_overtaken():
            await asyncio.sleep(timing.POLL_SECONDS)
            view = self._board.view
            holders = set() if view.closing else view.thin_links(self._stage)
            lighter = draft.without(holders, view.thin_links(self._stage, as_owners=True))
            if lighter != draft and lighter.parts:
                raise _Setback(lighter)

    async def _collect_offers(self) -> dict[str, list[Delta]]:
        """By holder. A replica that is too late goes on sealing, and offers that delta in the next round."""
        asked, started = rules.asked(self._board.view, self._stage), aio.now()
        calls = {peer: asyncio.create_task(self._ask_for_offer(peer)) for peer in asked}
        quorum_after = None
        try:
            while waiting := {peer for peer, call in calls.items() if not call.done()}:
                view, waited = self._board.view, aio.now() - started
                if quorum_after is None and rules.has_quorum(asked, waiting):
                    quorum_after = waited
                if not rules.awaits_offers(view, self._stage, waiting, waited, quorum_after) or self._is_overtaken():
                    break
                pending = [calls[peer] for peer in waiting]
                await asyncio.wait(pending, timeout=timing.CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            offers = {peer: call.result() for peer, call in calls.items() if call.done()}
            return {peer: deltas for peer, deltas in offers.items() if deltas is not None}
        finally:
            await aio.cancel(calls.values())

    async def _ask_for_offer(self, peer: str) -> list[Delta] | None:
        view = self._board.view
        merged, seconds = self._parent.header.serials.get(peer, 0), view.limits.offer(peer)
        request = OfferRequest(stage=self._stage, parent=self._parent.hash, merged=merged, closing=view.closing)
        try:
            if peer == self._me:
                reply = await asyncio.wait_for(self._own_offer(request), seconds)
            else:
                reply = await self._context.calls.call(peer, OFFER, request, seconds)
        except (CallFailed, TimeoutError) as error:
            log.debug("stage %d: no offer: %s", self._stage, error)
            return None
        self._advances += 1
        return list(filter(self._context.sums(self._stage).fits, reply.deltas))  # the latest run has every shard

    async def _average(self, draft: Draft) -> tuple[list[Slice], set[str]] | None:
        """The slices, in our store, and the authors whom most owners left out of them."""
        slices, suspects = await self._reduce(draft)
        await self._gather(draft, slices)
        return slices, suspects

    async def _reduce(self, draft: Draft) -> tuple[list[Slice], set[str]]:
        if _is_own_mean(draft):  # which is not quantised twice
            return [Slice(blob=part.blobs[0], owner=part.holder) for part in draft.parts.values()], set()
        replies = await aio.every(self._ask_for_slice(draft, index) for index in range(len(draft.owners)))
        answers = [(index, draft.owners[index], reply) for index, reply in enumerate(replies) if reply]
        for index, _, reply in answers:
            if reply.undecodable:
                raise _Setback(await self._judge(draft, index, reply.undecodable))
        unreadable = {owner: reply.unreadable for _, owner, reply in answers if reply.unreadable}
        silent = {owner for owner, reply in zip(draft.owners, replies, strict=True) if reply is None}
        if unreadable or silent:
            raise _Setback(after_failures(draft, unreadable, silent))
        votes = Counter(author for *_, reply in answers for author in set(reply.flagged) & draft.parts.keys())
        slices = [Slice(blob=reply.blob, owner=owner) for _, owner, reply in answers if reply.blob]
        return slices, {author for author, count in votes.items() if 2 * count > len(slices)}

    async def _ask_for_slice(self, draft: Draft, index: int) -> Reduced | None:
        """None from an owner that is gone, refuses, or makes no progress."""
        header, owner, count = self._parent.header, draft.owners[index], len(draft.owners)
        last_slices = [part.blob.digest for part in header.slices]
        plan = Plan(
            stage=self._stage,
            era=header.era,
            height=header.height,
            amendment=self._parent.tip.anchor.amendment,
            last_slices=last_slices,
            parts=dict(draft.parts),
            index=index,
            count=count,
        )
        progress, advanced = -1, aio.now()
        while aio.now() - advanced < self._board.view.limits.progress:
            try:
                if owner == self._me:
                    reply = await self._reducer.reduce(self._me, plan)
                else:
                    reply = await self._context.transfer.retrying(
                        owner, lambda: self._context.calls.call(owner, REDUCE, plan, timing.STALL_SECONDS)
                    )
            except CallFailed as error:
                log.debug("stage %d: no slice: %s", self._stage, error)
                return None
            if reply.is_final:
                return None if reply.blob and reply.blob.size != self._sums.encoded_size(index, count) else reply
            if reply.progress > progress:
                progress, advanced = reply.progress, aio.now()
                self._advances += 1
        return None

    async def _judge(self, draft: Draft, index: int, author: str) -> Draft:
        """An owner says that a part is not finite. We believe only what we read ourselves."""
        owner, part = draft.owners[index], draft.parts.get(author)
        if part and owner == self._me:
            return draft.refusing([author])
        with contextlib.suppress(CallFailed):
            if part and not await self._is_finite(part, self._sums.share(index, len(draft.owners))):
                return draft.refusing([author])
        return draft.without(owners=[owner])

    async def _is_finite(self, part: Part, share: range) -> bool:
        blobs = self._context.store.blobs
        for blob in part.blobs:
            sums = self._sums.coded(part.codec_of(blob))
            start, stop = sums.byte_range(share)
            extent = Scratch(blobs.folder).reserve(stop - start)
            if part.holder == self._me:
                extent.write(0, blobs.read(blob, start, stop - start))
            else:
                await self._context.transfer.read_range(part.holder, blob, start, stop, extent.write)
            if not await asyncio.to_thread(sums.decodes, share, extent.read):
                return False
        return True

    async def _gather(self, draft: Draft, slices: list[Slice]) -> None:
        store, lost = self._context.store, set()

        async def fetch(part: Slice) -> None:
            if not store.blobs.has(part.blob):
                store.note(self._stage, part.blob)
            try:
                await self._context.transfer.fetch(store.blobs, part.blob, {part.owner} - {self._me}, READ_DELTA)
            except Unavailable:
                lost.add(part.owner)

        await aio.every(map(fetch, slices))
        if lost:
            raise _Setback(draft.without(holders=lost) if _is_own_mean(draft) else draft.without(owners=lost))

    async def _commit(
        self, anchor: Anchor | None, draft: Draft, slices: list[Slice], suspects: set[str]
    ) -> Commit | None:
        if anchor is None and not (draft.parts or draft.refused or self._board.view.amending):
            return None
        # Work that was left out of the mean must not use up the run's tokens, or earn credit.
        merged = {author: part for author, part in draft.parts.items() if author not in suspects}
        means, tokens = [s.blob for s in slices], [part.tokens for part in merged.values()]
        try:
            state = await asyncio.to_thread(self._sums.apply, self._parent.header.state, means, tokens)
        except BadData as error:
            if not await self._inputs_are_intact(slices):
                return None
            if isinstance(error, BadSlice) and not _is_own_mean(draft):
                owner = slices[error.index].owner
                raise _Setback(draft.without(owners=[owner]).flagging(owner)) from error
            raise _Setback(draft.refusing(list(draft.parts))) from error
        self._context.store.note(self._stage, state)
        if not await self._inputs_are_intact(slices):  # afterwards, so that damage during the step is caught too
            return None
        positions: dict[int, int] = {}
        for delta in (delta for author in merged for delta in draft.deltas[author]):
            positions |= {shard: max(row, positions.get(shard, 0)) for shard, row in delta.positions.items()}
        contributions = {author: _contribution(part, draft.deltas[author]) for author, part in merged.items()}
        serials = {author: draft.deltas[author][-1].serial for author in sorted({*draft.parts, *draft.refused})}
        flagged = sorted(draft.flagged | suspects)
        return child(
            self._parent, anchor, state, slices, contributions, flagged, positions, serials, self._board.amendment
        )

    async def _inputs_are_intact(self, slices: list[Slice]) -> bool:
        store = self._context.store
        return await asyncio.to_thread(
            lambda: store.verify(self._parent) and all(store.blobs.verify(s.blob) for s in slices)
        )


def _contribution(part: Part, deltas: Sequence[Delta]) -> Contribution:
    *earlier, last = (blob.digest for blob in part.blobs)
    # The part's count may have been cut down to what others witnessed.
    entered = min(part.tokens, sum(delta.entered for delta in deltas))
    return Contribution(offer=last, earlier=earlier, tokens=part.tokens, entered=entered, name=deltas[-1].name)


def _is_own_mean(draft: Draft) -> bool:
    parts = draft.parts.values()
    return sum(len(part.blobs) for part in parts) <= 1 and not any(part.codecs for part in parts)

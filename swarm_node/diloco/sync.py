"""One stage on one node: follow the best commit, keep the replica on it, and lead when it is our turn."""

import asyncio
import errno
import logging
from collections.abc import Callable

from swarm_node import aio
from swarm_node.diloco import rules
from swarm_node.diloco.context import Context, seconds_to_move
from swarm_node.diloco.contributor import Contributor, Trainable
from swarm_node.diloco.follower import Follower, tell_history
from swarm_node.diloco.leader import Leader
from swarm_node.diloco.messages import (
    HISTORY,
    OFFER,
    REDUCE,
    History,
    HistoryRequest,
    Offer,
    OfferRequest,
    Plan,
    Reduced,
)
from swarm_node.errors import BadData
from swarm_node.net.rpc import Caller, Refused
from swarm_node.roster.heartbeat import Holding
from swarm_node.store.commit import Commit, Tip, child, genesis
from swarm_node.store.state import write_state
from swarm_node.transfer import Unavailable

log = logging.getLogger(__name__)

_TURN_SECONDS = 15  # that each replica ahead of us in line gets to start leading
_CATCH_UP_SECONDS = 30
_UNREADABLE = (errno.ENOENT, errno.EIO)


class StageSync:
    def __init__(self, context: Context, stage: int, checkpoints: int) -> None:
        """`checkpoints` is how many to keep. A peer gives 0, and follows only what it hosts or backs up."""
        self.stage = stage
        self.held: Commit | None = context.store.best(stage)
        self.contributor: Contributor | None = None
        self.discarded = 0
        self.trouble: str | None = None
        self._context = context
        self._board = context.board
        self._checkpoints = checkpoints
        self._follower = Follower(context, stage)
        self._leading = False
        self._due: tuple[str, float] | None = None
        self._failing, self._failures = "", 0
        self.publish()

    def attach(self, replica: Trainable, positions: Callable[[], dict[int, int]]) -> None:
        self.contributor = Contributor(self._context, self.stage, replica, positions)
        self._board.changed.notify()

    def detach(self) -> None:
        if self.contributor:
            self.discarded += self.contributor.tokens
            self.contributor.release()
        self.contributor = None
        self.publish()

    async def begin(self, replica: Trainable) -> None:
        """Make round 0 from a replica's initial weights, unless the run is known to be past it."""
        weights, _, _ = await replica.snapshot()
        state = await asyncio.to_thread(write_state, self._context.store.blobs, len(weights), [weights])
        if self.held is None and self._board.view.highest_round == 0:
            commit = genesis(self.stage, state)
            await asyncio.to_thread(self._context.store.add, commit)
            self.held = self.held or commit
            self.publish()
        else:
            self._context.store.note(self.stage, state)

    async def impose(self, commit: Commit) -> None:
        """Take up a commit that was made here from a state in the store, as a rollback does."""
        await asyncio.to_thread(self._context.store.add, commit)
        self.held = commit
        self.publish()

    @property
    def pending(self) -> int:
        return self.contributor.tokens if self.contributor else 0

    @property
    def serving(self) -> Commit | None:
        """The commit that the replica's weights descend from, if it is current."""
        holding = self._board.local.holdings.get(self.stage)
        return self.contributor.commit if self.contributor and holding and holding.ready else None

    def publish(self) -> None:
        own = self.contributor
        if own and own.commit:
            goal = rules.target(self._board.view, self.stage, own.commit.tip)
            ready = rules.is_current(own.commit.tip, goal) and self.trouble is None
            holding = Holding(
                tip=own.commit.tip,
                training=True,
                ready=ready,
                leading=self._leading,
                tokens=own.tokens,
                steps=own.steps,
            )
            self._board.local.hold(self.stage, holding)
        else:
            self._board.local.hold(self.stage, Holding(tip=self.held.tip) if self.held else None)

    async def run(self) -> None:
        while True:
            try:
                acted = await self._act()
            except OSError as error:
                if error.errno in _UNREADABLE and await self._drop_damaged():
                    continue
                trouble = f"cannot write checkpoints ({error.strerror or error}); free some disk space"
                if trouble != self.trouble:
                    log.warning("Stage %d: %s.", self.stage, trouble)
                self.trouble = trouble
                self.publish()
                await asyncio.sleep(5)
                self.trouble = None
                continue
            if not acted:
                await self._board.changed.wait(1)

    async def _drop_damaged(self) -> bool:
        """Whether any of our states was damaged. They are then fetched again like any that we lack."""
        store = self._context.store
        intact = [await asyncio.to_thread(store.verify, commit) for commit in store.whole(self.stage)]
        if self.held and not store.is_whole(self.held):
            self.held = store.best(self.stage)
        return not all(intact)

    async def _act(self) -> bool:
        view, me, own = self._board.view, self._board.me, self.contributor
        mine = self.held.tip if self.held else None
        if own and self.held and own.commit != self.held and (own.commit or not rules.target(view, self.stage, mine)):
            await self._adopt(self.held)
            return True
        self.publish()
        if not (self._checkpoints or self._board.local.hosts(self.stage) or rules.backup(view, self.stage) == me):
            if mine and rules.is_spare(view, self.stage, me, mine):
                self.held = None
                self.publish()
                await asyncio.to_thread(self._context.store.forget, self.stage)
                return True
            return False
        if goal := rules.target(view, self.stage, mine):
            await self._follow(goal)
            return True
        if own and self.held and self._is_my_turn(self.held.tip):
            await self._lead(own, self.held)
            return True
        if self.held and (first := view.best[0]) and rules.is_carried_along(view, self.stage, self.held.tip):
            # Every holder writes the same bytes, so this needs no leader.
            unchanged = child(self.held, first.anchor, self.held.header.state, [], {}, [], {})
            await asyncio.to_thread(self._context.store.add, unchanged)
            await self._adopt(unchanged)
            return True
        return False

    async def _follow(self, goal: Tip) -> None:
        async def reached(commit: Commit) -> None:
            if self.held is None or commit.tip.rank > self.held.tip.rank:
                await self._adopt(commit, settle=commit.hash == goal.hash)

        try:
            await self._follower.approach(goal, reached)
        except (Unavailable, BadData) as error:
            log.debug("stage %d: %s", self.stage, error)
            await asyncio.sleep(1)
            if rules.target(self._board.view, self.stage, self.held.tip if self.held else None) == goal:
                self._failures = self._failures + 1 if goal.hash == self._failing else 1
                self._failing = goal.hash
                if isinstance(error, BadData) or self._failures >= 5:
                    self._board.pass_over(goal.hash)
        if self.held and not self._context.store.is_whole(self.held):
            self.held = self._context.store.best(self.stage)

    async def _adopt(self, commit: Commit, settle: bool = True) -> None:
        self.held = commit
        own = self.contributor
        if own and (settle or (own.commit and commit.header.parent == own.commit.hash)):
            discarded = await own.settle(commit)
            if discarded and commit.tip.round:
                self.discarded += discarded
                log.info("Stage %d: round %d left out %d of our tokens.", self.stage, commit.tip.round, discarded)
        self.publish()
        in_use = self._context.transfer.in_use() | ({own.commit.header.state.digest} if own and own.commit else set())
        await asyncio.to_thread(self._context.store.prune, self.stage, self._checkpoints, in_use)

    def _is_my_turn(self, mine: Tip) -> bool:
        view = self._board.view
        delay = rules.close_after(view, self.stage, mine)
        if delay is None:
            self._due = None
            return False
        if self._due is None or self._due[0] != mine.hash:
            self._due = mine.hash, aio.now()
        group = rules.group(view, self.stage, mine, rules.offenders(self._context.store.ancestry(self.held)))
        if self._board.me not in group:
            return False
        at_work = any(h.leading and h.tip.hash == mine.hash for h in view.holdings[self.stage].values())
        size = self._board.run.model.stages[self.stage].size
        patience = _TURN_SECONDS * group.index(self._board.me) + (seconds_to_move(4 * size) if at_work else 0)
        return aio.now() - self._due[1] >= delay + patience

    async def _lead(self, own: Contributor, parent: Commit) -> None:
        view = self._board.view
        anchor = view.best[0].anchor if self.stage and view.best[0] else None
        if anchor and not anchor.is_near(parent.tip.anchor) and (lost := anchor.tokens - parent.tip.anchor.tokens) > 0:
            self.discarded += lost
            log.warning(
                "Stage %d goes on from round %d, the newest copy that anyone holds. Its %s tokens since are lost.",
                *(self.stage, parent.tip.round, f"{lost:,}"),
            )
        self._leading = True
        self.publish()
        try:
            commit = await Leader(self._context, own, parent).lead(rules.group(view, self.stage, parent.tip), anchor)
            if commit:
                await asyncio.to_thread(self._context.store.add, commit)
                await self._adopt(commit)
        finally:
            self._leading = False
        self.publish()
        if commit is None:
            if not rules.target(self._board.view, self.stage, parent.tip):
                await own.start_again()
            await asyncio.sleep(0.5)

    async def at(self, parent: str) -> Contributor:
        """Our contributor, once it is on this commit. The leader may have got there a moment before us."""
        deadline = aio.now() + _CATCH_UP_SECONDS
        while (own := self.contributor) and own.commit and aio.now() < deadline:
            if own.commit.hash == parent:
                return own
            if any(commit.hash == parent for commit in self._context.store.ancestry(own.commit)):
                break
            await self._board.changed.wait(1)
        raise Refused("it has no replica at that commit")


class StageSyncs(list[StageSync]):
    """A sync for each stage, and the calls that reach them."""

    def __init__(self, context: Context, checkpoints: int) -> None:
        super().__init__(StageSync(context, stage, checkpoints) for stage in range(context.store.stages))
        self._store = context.store
        context.calls.serve(OFFER, self._on_offer)
        context.calls.serve(REDUCE, self._on_reduce)
        context.calls.serve(HISTORY, self._on_history)

    async def run(self) -> None:
        await aio.every(sync.run() for sync in self)

    async def _contributor(self, stage: int, parent: str) -> Contributor:
        if stage >= len(self):
            raise Refused("no such stage")
        return await self[stage].at(parent)

    async def _on_offer(self, caller: Caller, request: OfferRequest) -> Offer:
        return await (await self._contributor(request.stage, request.parent)).offer(request.parent)

    async def _on_reduce(self, caller: Caller, plan: Plan) -> Reduced:
        return await (await self._contributor(plan.stage, plan.parent)).reduce(plan)

    async def _on_history(self, caller: Caller, request: HistoryRequest) -> History:
        return tell_history(self._store, request)

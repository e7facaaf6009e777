"""A seed: an entry point, a relay, and a keeper of checkpoints and data. It trains nothing and directs nobody."""

import asyncio
import contextlib
import itertools
import logging
import statistics
from collections import deque
from collections.abc import Callable

from swarm_node import aio
from swarm_node.config.run import Run
from swarm_node.config.schema import RunConfig
from swarm_node.file_cache import FileCache
from swarm_node.node.joining import ensure_identity, listen_addresses, open_node, read_address, stored_charter
from swarm_node.node.member import Member, find_run
from swarm_node.node.organise import create_run
from swarm_node.node.status import Status
from swarm_node.settings import NodeSettings
from swarm_node.store.commit import Commit, reissue
from swarm_node.store.files import write_atomically
from swarm_node.store.folder import Folder
from swarm_node.text import numbers_text
from swarm_node.transfer import Unavailable

log = logging.getLogger(__name__)

_JUMP_FACTOR = 1.15
_JUMP_NATS = 0.1


async def run_seed(
    settings: NodeSettings,
    config: RunConfig | None,
    stop: asyncio.Event,
    watch: Callable[[Status], None],
    preparing: Callable[[int], None],
) -> None:
    """With a config it organises that run, unless the folder holds it already. Returns once `stop` is set."""
    folder = Folder(settings.folder)
    async with contextlib.AsyncExitStack() as stack:

        async def enter() -> Member:
            if settings.join:
                await read_address(settings.join)
            stack.enter_context(folder.locked())
            with contextlib.ExitStack() as ports:  # a taken port should not cost an hour of preparation
                listen_addresses(ports, settings, folder, fixed_port=True)
            if config and not stored_charter(folder):
                identity = ensure_identity(folder)
                await aio.in_daemon_thread(lambda: create_run(config, folder, identity, preparing))
            node = await stack.enter_async_context(open_node(settings, folder, "relay"))
            charter, entries = await find_run(node, settings)
            return await stack.enter_async_context(Member.enter(node, charter, entries, settings.name, seed=True))

        if member := await aio.unless(stop, enter()):
            write_atomically(folder.join, f"{member.address}\n".encode())
            seed = Seed(member, watch)
            for work in (seed.keep_reporting(), seed.keep_checkpoints(), seed.copy_files()):
                member.tasks.spawn(work)
            await aio.unless(stop, member.tasks.failure())
            seed.report()


class Seed:
    def __init__(self, member: Member, watch: Callable[[Status], None]) -> None:
        self._member = member
        self._board = member.board
        self._watch = watch
        self._validations: deque[tuple[int, float]] = deque(maxlen=5)
        self._validated_mixture: list[float] = []
        self._last_good: list[Commit] | None = None
        self._before_jumps: list[list[Commit]] = []  # the first and the latest
        self._alarm: str | None = None
        self._newest_kept = next((checkpoint[0].tip.round for checkpoint in member.store.checkpoints()), None)

    def report(self) -> None:
        member = self._member
        status = member.status()
        self._watch_validation(status)
        self._watch_milestones(status.checkpoints)
        troubles = {sync.trouble for sync in member.syncs if sync.trouble}
        member.warnings = [*troubles, *([self._alarm] if self._alarm else [])]
        member.record(status)
        self._watch(status)

    async def keep_reporting(self) -> None:
        while True:
            self.report()
            self._member.check_welcome()
            await asyncio.sleep(1)

    def _watch_milestones(self, kept: list[int]) -> None:
        """`kept` has the newest first."""
        if kept and self._newest_kept is not None:
            passed = filter(self._member.run.config.checkpoints.is_milestone, range(self._newest_kept + 1, kept[0]))
            if missed := [round_ for round_ in passed if round_ not in kept]:
                log.warning(
                    "This seed was too far behind to keep the milestones of these rounds: %s. Another seed may have.",
                    numbers_text(missed),
                )
        self._newest_kept = kept[0] if kept else self._newest_kept

    def _watch_validation(self, status: Status) -> None:
        """Flag a round after which the validation loss jumps, and hold on to the checkpoint from before it."""
        round_, loss = status.validation_round, status.validation_loss
        if round_ is None or loss is None or (self._validations and self._validations[-1][0] == round_):
            return
        mixture = [source.share for source in status.sources if source.validation_loss is not None]
        if mixture != self._validated_mixture:  # the loss of another mixture is no measure for this one
            self._validated_mixture = mixture
            self._validations.clear()
        usual = statistics.median(value for _, value in self._validations) if self._validations else loss
        if loss <= max(_JUMP_FACTOR * usual, usual + _JUMP_NATS):
            self._validations.append((round_, loss))
            self._alarm = None
            self._last_good = next((c for c in self._member.store.checkpoints() if c[0].tip.round <= round_), None)
        elif self._alarm is None:
            self._alarm = f"Validation loss jumped from {usual:.3f} to {loss:.3f} after round {round_}."
            if self._last_good:
                self._alarm += f" To go back: swarm-node rollback {self._last_good[0].tip.round}"
                # The advice must still work if the loss recovers a little before the organiser reads it.
                self._before_jumps[1:] = [self._last_good]
            log.warning("%s", self._alarm)
        kept = [*(self._last_good or ()), *itertools.chain(*self._before_jumps)]
        self._member.transfer.protected = {commit.header.state.digest for commit in kept}

    async def keep_checkpoints(self) -> None:
        board, syncs = self._board, self._member.syncs
        while True:
            await self._roll_back_if_ordered()
            tips = [sync.held.tip if sync.held else None for sync in syncs]
            finished = board.view.finished and tips == board.view.best
            if finished != board.local.finished:
                board.local.set_finished(finished)
                self.report()
            await board.changed.wait(1)

    async def _roll_back_if_ordered(self) -> None:
        member, orders = self._member, self._member.node.access.orders
        if member.board.me != member.charter.organiser or orders.rollback_to is None:
            return
        if all(sync.held and sync.held.tip.era == orders.era for sync in member.syncs):
            return
        checkpoints = member.store.checkpoints()
        chosen = next((c for c in checkpoints if c[0].hash == orders.rollback_to), None)
        if chosen is None and checkpoints:
            log.warning("That checkpoint has just been deleted; going back to the oldest of the recent ones.")
            chosen = checkpoints[: member.run.config.checkpoints.keep][-1]
        if chosen:
            discarded = self._board.view.tokens - chosen[0].tip.tokens
            for commit in chosen:
                member.transfer.pin(commit.header.state)
            for sync, commit in zip(member.syncs, reissue(chosen, orders.era, len(orders.amendments)), strict=True):
                await sync.impose(commit)
            self._alarm, self._before_jumps = None, []
            self._validations.clear()
            log.warning("Rolled back to round %d, which discards %s tokens.", chosen[0].tip.round, f"{discarded:,}")

    async def copy_files(self) -> None:
        """A further seed takes a copy of the data, so that the run can outlive the first."""
        board = self._board
        while True:
            amendment = board.amendment
            await self._copy_files_of(board.run)
            while board.amendment == amendment:
                await board.changed.wait(60)

    async def _copy_files_of(self, run: Run) -> None:
        member, data = self._member, run.data
        cache = FileCache(self._board, member.transfer, member.files)
        for blob in (*data.tokenizer.values(), *run.model.files.values(), *(shard.blob for shard in data.in_swarm)):
            while not member.files.has(blob):
                try:
                    await cache.get(blob)
                except (Unavailable, OSError):
                    await asyncio.sleep(10)

"""A volunteer's process, from joining to exit."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Callable

import torch

from swarm_node import aio, placement
from swarm_node.diloco.keeper import Keeper
from swarm_node.errors import UserError
from swarm_node.model.device import choose_devices, device_name, limit_memory, measure_speed, memory_in_use
from swarm_node.net.rpc import Caller
from swarm_node.node.capacity import Capacity
from swarm_node.node.hosting import Hosting
from swarm_node.node.joining import open_node, read_address
from swarm_node.node.member import Member, find_run
from swarm_node.node.status import Status, volunteers
from swarm_node.pipeline.messages import MICROBATCH, Microbatch, Outcome
from swarm_node.pipeline.meter import Meter
from swarm_node.pipeline.payloads import Payloads
from swarm_node.pipeline.reader import Library, reading_order
from swarm_node.pipeline.worker import BUSY
from swarm_node.replica.compute import Compute, OutOfMemory
from swarm_node.roster.heartbeat import Gauges, Report
from swarm_node.settings import NodeSettings, Resources
from swarm_node.store.folder import Folder
from swarm_node.text import printable
from swarm_node.transfer import Unavailable

log = logging.getLogger(__name__)

Watcher = Callable[[Status, str], None]

_SETTLE_SECONDS = 1.5  # for peers that start together to hear of each other
_GAP_SECONDS = 3  # that a stage must be uncovered before a peer moves to it
_IMBALANCE_SECONDS = 20
_HAND_OVER_SECONDS = 6
_LAST_CHECKPOINT_SECONDS = 20  # to wait for a seed that is not there
_SEED_DOWNLOAD_SECONDS = 3600
_RETRY_MEMORY_SECONDS = 60
_MODEL_SHARE_OF_PEAK = 0.5  # a first guess, until microbatches have been timed


async def run_peer(settings: NodeSettings, resources: Resources, stop: asyncio.Event, watch: Watcher) -> None:
    """Returns when the run is finished, or soon after `stop` is set."""
    if resources.threads:
        torch.set_num_threads(resources.threads)
    devices, folder = choose_devices(resources.device), Folder(settings.folder)
    if resources.parallel and len(devices) == 1:
        raise UserError("--parallel needs several devices. List them, as in --device cuda:0,cuda:1.")
    limit_memory(devices[0], resources.memory)
    async with contextlib.AsyncExitStack() as stack:

        async def enter() -> Peer:
            if settings.join:
                await read_address(settings.join)
            stack.enter_context(folder.locked())
            node = await stack.enter_async_context(open_node(settings, folder))
            charter, entries = await find_run(node, settings)
            capacity = Capacity(charter.run, resources, devices, folder.path)
            member = await stack.enter_async_context(Member.enter(node, charter, entries, settings.name, seed=False))
            log.info("Joined %s with %s.", printable(charter.run.config.name), device_name(*devices))
            return Peer(member, capacity, watch)

        if peer := await aio.unless(stop, enter()):
            await peer.run(stop)


class Peer:
    def __init__(self, member: Member, capacity: Capacity, watch: Watcher) -> None:
        self._member = member
        self._board = member.board
        self._capacity = capacity
        self._watch = watch
        self._costs = [stage.cost for stage in member.run.model.stages]
        # Several devices each have a process, and this one only waits for them.
        self._compute = Compute(torch.device("cpu") if capacity.crew else capacity.devices[0])
        self._library = Library(member.board, member.transfer, member.files)
        self._meter = Meter()
        self._hosting: Hosting | None = None
        self._device_name = device_name(*capacity.devices)[:100]
        self._finished: Status | None = None
        member.rpc.serve(MICROBATCH, self._on_microbatch, Payloads(member.run).request_bytes)

    async def run(self, stop: asyncio.Event) -> None:
        tasks = self._member.tasks
        try:
            devices = self._capacity.devices
            peak = await asyncio.to_thread(measure_speed, devices[0], self._capacity.precision)
            self._board.update(speed=len(devices) * peak * _MODEL_SHARE_OF_PEAK)
            tasks.spawn(self._keep_reporting())
            tasks.spawn(self._keep_stocked())
            hosting = tasks.spawn(self._keep_hosting())
            await aio.first(tasks.failure(), aio.unless(stop, self._see_the_end()))
            if self._hosting and not self._finished:
                log.info("Handing over.")
                await aio.at_most(
                    _HAND_OVER_SECONDS + 1,
                    aio.every([self._hosting.hand_over(_HAND_OVER_SECONDS), self._hosting.save_optimizers()]),
                )
            self._report()
            await aio.cancel([hosting])
        finally:
            self._compute.stop()

    async def _on_microbatch(self, caller: Caller, request: Microbatch) -> Outcome:
        worker = self._hosting.worker if self._hosting else None
        return await worker.serve(caller, request) if worker else BUSY

    async def _see_the_end(self) -> None:
        """Returns once a seed holds the last checkpoint, or none has come for it."""
        board = self._board

        def is_safe() -> bool:
            return any(beat.finished for beat in board.view.beats.values() if beat.seed)

        while not board.view.finished:  # from the commits themselves: any peer could say that it is a seed
            await board.changed.wait(1)
        self._finished = self._member.status().model_copy(update={"state": "finished", "reason": None})
        started = last_seed = aio.now()
        while not is_safe():
            if any(beat.seed for beat in board.view.beats.values()):
                last_seed = aio.now()
            if aio.now() > min(last_seed + _LAST_CHECKPOINT_SECONDS, started + _SEED_DOWNLOAD_SECONDS):
                log.warning("No seed took the last checkpoint. Keep %s: it holds part.", self._member.node.folder.path)
                break
            await board.changed.wait(1)
        deadline = aio.now() + _HAND_OVER_SECONDS
        while aio.now() < deadline and any(self._is_behind(keeper) for keeper in self._member.keepers):
            await board.changed.wait(0.2)
        log.info("The run is finished. Thank you for the %s tokens.", f"{self._meter.tokens:,}")

    def _is_behind(self, keeper: Keeper) -> bool:
        best = self._board.view.best[keeper.stage]
        return bool(keeper.serving and best and keeper.serving.tip.rank < best.rank)

    async def _keep_hosting(self) -> None:
        span = self._capacity.pinned or self._member.node.folder.memo().span
        while True:
            reach = self._capacity.reach()
            if span is None or span not in placement.Volunteer(1, reach).choices():
                span = await self._choose_span(reach)
            pinned = bool(self._capacity.pinned)
            self._board.update(True, span=span, reach=reach, pinned=pinned, leaving=False, destination=None)
            with contextlib.suppress(OSError):
                self._member.node.folder.remember(span=span)
            bounds = self._member.run.boundaries
            log.info("Hosting blocks %d:%d of %d.", bounds[span[0]], bounds[span[1]], bounds[-1])
            self._hosting = Hosting(self._member, self._capacity, self._compute, self._library, self._meter, span)
            try:
                span = await aio.first(self._await_move(self._hosting), self._hosting.run())
            except OutOfMemory:
                if self._capacity.lighten():
                    log.warning("Out of memory; loading again with a lighter load.")
                else:
                    log.warning("Out of memory even at the lightest load; looking for a shorter span.")
                    self._capacity.rule_out(self._hosting.span)
                    span = None
            self._hosting = None
            gc.collect()
            torch.cuda.empty_cache()

    async def _choose_span(self, reach: list[int]) -> placement.Span:
        while True:
            self._board.update(True, span=None, reach=reach, pinned=False)
            await asyncio.sleep(_SETTLE_SECONDS)
            if span := placement.assign(self._costs, volunteers(self._board.view)).get(self._board.me):
                return span
            log.warning("No stage fits in the memory that is free; trying again in a minute.")
            await asyncio.sleep(_RETRY_MEMORY_SECONDS)
            self._capacity.try_everything_again()
            reach[:] = self._capacity.reach()

    async def _await_move(self, hosting: Hosting) -> placement.Span | None:
        """The span to move to, once the reason for it has lasted."""
        since = aio.now()
        while True:
            await asyncio.sleep(0.5 + len(self._board.view.beats) / 100)
            peers = volunteers(self._board.view)
            move = None if self._capacity.pinned or self._finished else placement.move(self._costs, peers)
            if move is None or move[0] != self._board.me:
                since = aio.now()
                continue
            has_gap = min(placement.throughputs(self._costs, peers)) == 0
            if aio.now() - since >= (_GAP_SECONDS if has_gap else _IMBALANCE_SECONDS):
                # Saying where we are going first keeps a second peer from going too.
                self._board.update(True, destination=move[1])
                await hosting.hand_over(_HAND_OVER_SECONDS)
                return move[1]

    async def _keep_stocked(self) -> None:
        """The first stage's backup stocks data too, since it is the likeliest to take that stage over."""
        while True:
            if 0 in self._board.own.holdings:
                held, hosting = self._member.keepers[0].held, self._hosting
                if hosting and hosting.span[0] == 0:
                    order = hosting.reader.order()
                else:
                    order = reading_order(self._member.run, held.header.positions if held else {}, self._board.me)
                with contextlib.suppress(Unavailable, OSError):
                    await self._library.stock(order, self._capacity.cache_bytes)
                await asyncio.sleep(5)
            await asyncio.sleep(0.5)

    def _why_idle(self) -> str:
        hosting, view = self._hosting, self._board.view
        if self._finished:
            return "the run is finished"
        if trouble := next((keeper.trouble for keeper in self._member.keepers if keeper.trouble), None):
            return trouble
        if hosting is None:
            return "choosing blocks"
        if hosting.worker is None:
            return "loading the model"
        if view.obstacle:
            return view.obstacle
        if any(self._member.keepers[stage].serving is None for stage in range(*hosting.span)):
            return "catching up with the swarm"
        return "no seed or peer has the training data" if hosting.reader.starved else ""

    def _report(self) -> None:
        member, meter, hosting = self._member, self._meter, self._hosting
        credits = [keeper.held.header.credits.get(self._board.me, 0) for keeper in member.keepers if keeper.held]
        report = Report(
            device=self._device_name,
            tokens_per_second=meter.sample_rate(),
            accepted=max([self._board.own.report.accepted, *credits]),
            loss=meter.loss,
            validation=meter.validation,
            memory=(hosting and hosting.memory_in_use()) or memory_in_use(self._compute.device),
            bytes_sent=member.rpc.bytes_sent.total(),
            bytes_received=member.rpc.bytes_received,
            discarded=max(keeper.discarded for keeper in member.keepers),
            duplicates=meter.duplicates,
            idle=self._why_idle()[:300],
            gauges=hosting.gauges if hosting else Gauges(),
        )
        worker = hosting.worker if hosting else None
        speed = worker.speed if worker and worker.speed else self._board.own.speed
        stalled = bool(worker and self._compute.seconds_on_job > (30 + 20 * worker.service if worker.service else 600))
        self._board.update(report=report, speed=speed, witnessed=meter.witnessed(), stalled=stalled)
        if worker:
            worker.forget_the_departed()
        status = self._finished or member.status()
        member.record(
            status,
            tokens=meter.tokens,
            microbatches=meter.microbatches,
            steps=hosting.steps if hosting else 0,
            first_forward=meter.first_forward,
            last_backward=meter.last_backward,
            busy_seconds=self._compute.busy_seconds,
            loss=meter.loss,
            discarded=report.discarded,
        )
        self._watch(status, self._board.me)

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            self._member.check_welcome()
            await asyncio.sleep(1)

"""A volunteer's process, from joining to exit."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Callable

import torch

from swarm_node import aio, placement
from swarm_node.diloco.sync import StageSync
from swarm_node.errors import UserError
from swarm_node.file_cache import FileCache
from swarm_node.model.device import choose_devices, device_name, limit_memory, measure_speed
from swarm_node.net.rpc import Caller
from swarm_node.node.capacity import Capacity
from swarm_node.node.hosting import Hosting
from swarm_node.node.joining import open_node, read_address
from swarm_node.node.member import Member, find_run
from swarm_node.node.placing import Placer
from swarm_node.node.reporting import Reporter
from swarm_node.node.status import Status
from swarm_node.pipeline.messages import MICROBATCH, Microbatch, Outcome
from swarm_node.pipeline.meter import Meter
from swarm_node.pipeline.payloads import Payloads
from swarm_node.pipeline.reader import reading_order
from swarm_node.pipeline.worker import BUSY
from swarm_node.replica.compute import Compute, OutOfMemory
from swarm_node.settings import NodeSettings, Resources
from swarm_node.store.folder import Folder
from swarm_node.text import printable
from swarm_node.transfer import Unavailable

log = logging.getLogger(__name__)

Watcher = Callable[[Status, str], None]

_HAND_OVER_SECONDS = 6
_LAST_CHECKPOINT_SECONDS = 20  # to wait for a seed that is not there
_SEED_DOWNLOAD_SECONDS = 3600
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
        self._placer = Placer(member.board, capacity)
        # Several devices each have a process, and this one only waits for them.
        self._compute = Compute(torch.device("cpu") if capacity.crew else capacity.devices[0])
        self._cache = FileCache(member.board, member.transfer, member.files)
        self._meter = Meter()
        self._hosting: Hosting | None = None
        self._reporter = Reporter(member, self._compute, self._meter, device_name(*capacity.devices))
        member.rpc.serve(MICROBATCH, self._on_microbatch, Payloads(member.run).request_bytes)

    async def run(self, stop: asyncio.Event) -> None:
        tasks = self._member.tasks
        try:
            devices = self._capacity.devices
            peak = await asyncio.to_thread(measure_speed, devices[0], self._capacity.precision)
            self._board.local.set_speed(len(devices) * peak * _MODEL_SHARE_OF_PEAK)
            tasks.spawn(self._keep_reporting())
            tasks.spawn(self._keep_stocked())
            hosting = tasks.spawn(self._keep_hosting())
            await aio.first(tasks.failure(), aio.unless(stop, self._see_the_end()))
            if self._hosting and not self._reporter.finished:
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
        self._reporter.finished = self._member.status().model_copy(update={"state": "finished", "reason": None})
        started = last_seed = aio.now()
        while not is_safe():
            if any(beat.seed for beat in board.view.beats.values()):
                last_seed = aio.now()
            if aio.now() > min(last_seed + _LAST_CHECKPOINT_SECONDS, started + _SEED_DOWNLOAD_SECONDS):
                log.warning("No seed took the last checkpoint. Keep %s: it holds part.", self._member.node.folder.path)
                break
            await board.changed.wait(1)
        deadline = aio.now() + _HAND_OVER_SECONDS
        while aio.now() < deadline and any(self._is_behind(sync) for sync in self._member.syncs):
            await board.changed.wait(0.2)
        log.info("The run is finished. Thank you for the %s tokens.", f"{self._meter.tokens:,}")

    def _is_behind(self, sync: StageSync) -> bool:
        best = self._board.view.best[sync.stage]
        return bool(sync.serving and best and sync.serving.tip.rank < best.rank)

    async def _keep_hosting(self) -> None:
        span = self._capacity.pinned or self._member.node.folder.memo().span
        while True:
            span = await self._placer.take(span)
            with contextlib.suppress(OSError):
                self._member.node.folder.remember(span=span)
            bounds = self._member.run.boundaries
            log.info("Hosting blocks %d:%d of %d.", bounds[span[0]], bounds[span[1]], bounds[-1])
            self._hosting = Hosting(self._member, self._capacity, self._compute, self._cache, self._meter, span)
            try:
                span = await aio.first(self._move_when_needed(self._hosting), self._hosting.run())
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

    async def _move_when_needed(self, hosting: Hosting) -> placement.Span:
        destination = await self._placer.next_move()
        await hosting.hand_over(_HAND_OVER_SECONDS, destination)
        return destination

    async def _keep_stocked(self) -> None:
        """The first stage's backup stocks data too, since it is the likeliest to take that stage over."""
        while True:
            if 0 in self._board.local.holdings:
                held, hosting = self._member.syncs[0].held, self._hosting
                if hosting and hosting.span[0] == 0:
                    order = hosting.reader.order()
                else:
                    order = reading_order(self._member.run, held.header.positions if held else {}, self._board.me)
                with contextlib.suppress(Unavailable, OSError):
                    await self._cache.stock(order, self._capacity.cache_bytes)
                await asyncio.sleep(5)
            await asyncio.sleep(0.5)

    def _report(self) -> None:
        if self._hosting and self._hosting.worker:
            self._hosting.worker.forget_the_departed()
        self._watch(self._reporter.report(self._hosting), self._board.me)

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            self._member.check_welcome()
            await asyncio.sleep(1)

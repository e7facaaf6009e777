"""Real syncs, stores and transfers, with stand-ins for the network, the roster and the pipeline."""

import asyncio
import contextlib
import contextvars
import errno
import itertools
import shutil

import numpy as np

from swarm_node import aio
from swarm_node.diloco.context import Context
from swarm_node.diloco.sync import StageSyncs
from swarm_node.errors import BadData
from swarm_node.net.access import Orders
from swarm_node.net.rpc import Caller, CallFailed, Refused
from swarm_node.roster.board import Board
from swarm_node.roster.roster import SILENCE_SECONDS
from swarm_node.store.commits import CommitStore
from swarm_node.transfer import Transfer
from tests.simulation.loop import PROCESS
from tests.simulation.toys import ToyReplica

TICK = 0.25


class Node:
    """One process, from its start to its death. It is its own `Calls`. A seed has no span."""

    def __init__(self, world, name, span):
        self.world, self.name, self.span = world, name, span
        self.disk_full, self.hosting = False, None
        self.heard, self.handlers, self.calling, self.replicas, self.tasks = {}, {}, {}, {}, {}
        self.store = CommitStore(world.folder / name, len(world.run.model.stages))
        self.store.load()
        self.store.repair()
        self._watch_the_disk()
        self.board = Board(world.run, name, "", span is None, Orders(format=1, run=""))
        self.board.local.listen_at([], relay=False)
        self.transfer = Transfer(self, [self.store.blobs])
        keep = 0 if span else world.run.config.checkpoints.keep
        self.syncs = StageSyncs(Context(self.board, self, self.store, self.transfer), keep)
        self.spawn(self._start())

    def _watch_the_disk(self):
        add, write = self.store.add, self.store.blobs.write

        def checked_add(commit):
            self._need_space()
            self.world.witness(self, commit)
            add(commit)

        def checked_write(parts):
            self._need_space()
            return write(parts)

        self.store.add, self.store.blobs.write = checked_add, checked_write

    def _need_space(self):
        if self.disk_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    def spawn(self, work):
        context = contextvars.Context()
        context.run(PROCESS.set, self)
        task = self.world.loop.create_task(work, context=context)
        self.tasks[task] = None
        task.add_done_callback(self._finished, context=contextvars.Context())
        return task

    def _finished(self, task):
        del self.tasks[task]
        if not task.cancelled() and task.exception():
            self.world.errors.append(task.exception())

    async def _start(self):
        await asyncio.sleep(2 * TICK)  # to hear the others, if they can be heard
        self.spawn(self.syncs.run())
        self.hosting = self.spawn(self._host()) if self.span else None

    def move(self, span):
        self.span = span
        if self.hosting:
            self.hosting.cancel()
            self.hosting = self.spawn(self._host())

    async def _host(self):
        self.board.local.host(self.span, [])
        syncs = self.syncs[self.span[0] : self.span[1]]
        try:
            for sync in syncs:
                replica = self.replicas[sync.stage] = ToyReplica(self.world.initial_weights(sync.stage))
                while sync.held is None and self.board.view.highest_round == 0:
                    with contextlib.suppress(OSError):
                        await sync.begin(replica)
                        break
                    await asyncio.sleep(1)
                sync.attach(replica, dict)
            while True:
                await asyncio.sleep(self.world.random.uniform(0.5, 1.5) if self.span[0] == 0 else 3600)
                self._feed()
        finally:
            for sync in syncs:
                sync.detach()

    def _feed(self):
        """A microbatch takes no time. One that fails on its way back has trained only the later stages."""
        view, world, commit = self.board.view, self.world, self.syncs[0].serving
        if commit is None or view.obstacle or view.tokens >= world.run.config.training.total_tokens:
            return
        route, node, anchor = [], self, commit.tip.anchor
        for stage in view.stages:
            if not node.board.local.hosts(stage):
                if stage in node.board.view.gaps:
                    continue
                servers = node.board.view.servers(stage, anchor)
                following = world.nodes.get(world.random.choice(servers)) if servers else None
                if not world.in_touch(node, following):
                    return
                node = following
            serving = node.syncs[stage].serving
            if serving is None or not serving.tip.anchor.is_near(anchor):
                return
            route.append((node, stage))
        microbatch = next(world.microbatches)
        for node, stage in reversed(route):
            # A prime stride, so that a short run touches every slice.
            node.replicas[stage].train((microbatch + 200 * stage) * 257 % world.run.model.stages[stage].size)
            node.syncs[stage].publish()
            if world.is_unlucky():
                break

    def serve(self, method, handler, max_payload=0):
        self.handlers[method.name] = handler

    async def call(self, peer, method, request, seconds, max_payload=0):
        world, callee, reply = self.world, self.world.nodes.get(peer), self.world.loop.create_future()
        world.step()
        self.calling[reply] = peer
        timer = world.loop.call_later(seconds, _answer, reply, CallFailed("no answer"))
        try:
            if callee is None:
                world.loop.call_later(0.01, _answer, reply, CallFailed("nobody there"))
            elif world.connected(self, callee):
                for _ in range(1 + world.is_unlucky()):
                    callee.spawn(callee._handle(self, method, request, reply))
            outcome = await reply
        finally:
            timer.cancel()
            del self.calling[reply]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _handle(self, caller, method, request, reply):
        world, outcome = self.world, CallFailed("the connection closed")
        try:
            await asyncio.sleep(world.latency(len(request.payload)))
            if not world.is_unlucky():
                try:
                    result = await self.handlers[method.name](Caller(caller.name), request)
                    await asyncio.sleep(world.latency(len(result.payload)))
                except (CallFailed, BadData, OSError) as error:
                    result = Refused(str(error))
                outcome = outcome if world.is_unlucky() else result
        finally:
            if world.connected(self, caller):
                _answer(reply, outcome)

    def hear(self, peer, beat):
        self.heard[peer] = aio.now()
        self.board.hear(peer, beat)

    def lose(self, peer):
        del self.heard[peer]
        self.board.lose(peer)
        for reply in [reply for reply, callee in self.calling.items() if callee == peer]:
            _answer(reply, CallFailed("dropped"))


def _answer(reply, outcome):
    if not reply.done():
        reply.set_result(outcome)


class World:
    def __init__(self, run, folder, random):
        self.run, self.folder, self.random = run, folder, random
        self.loop = asyncio.get_running_loop()
        self.nodes, self.errors, self.commits = {}, [], {}
        self.boots, self.microbatches = itertools.count(), itertools.count()
        self.cut_off = set()
        self.bad_luck = 0.0
        self.bytes_a_second = 1e6
        self.step = lambda: None
        self._timer = self.loop.call_soon(self._tick)

    def initial_weights(self, stage):
        """They differ a little between peers, as they do between processors."""
        return np.arange(self.run.model.stages[stage].size) / 1024 + stage + self.random.randrange(2) * 1e-6

    def witness(self, node, commit):
        """Called before any node records a commit."""
        self.commits.setdefault(commit.hash, commit)

    def is_unlucky(self):
        return self.random.random() < self.bad_luck

    def latency(self, size=0):
        late = self.random.expovariate(0.5) if self.is_unlucky() else 0
        return self.random.uniform(0.001, 0.03) + size / self.bytes_a_second + late

    def connected(self, a, b):
        return (a.name in self.cut_off) == (b.name in self.cut_off)

    def in_touch(self, a, b):
        return b is not None and self.connected(a, b) and not self.loop.is_frozen(b)

    def start(self, name, span):
        self.nodes[name] = Node(self, name, span)
        return self.nodes[name]

    def kill(self, name, wipe=False):
        node = self.nodes.pop(name)
        self.loop.thaw(node)
        for task in node.tasks:
            task.cancel()
        if wipe:
            shutil.rmtree(self.folder / name)

    def _tick(self):
        """Heartbeats. One that says nothing new only shows that its sender is alive."""
        now = self.loop.time()
        running = [node for node in self.nodes.values() if not self.loop.is_frozen(node)]
        for node in running:
            known = node.board._beats
            for other in running:
                if other is node or not self.connected(node, other) or self.is_unlucky():
                    continue
                if known.get(other.name) is other.board.local.heartbeat:
                    node.heard[other.name] = now
                elif self.is_unlucky():
                    self.loop.call_later(
                        self.random.expovariate(0.5), node.hear, other.name, other.board.local.heartbeat
                    )
                else:
                    node.hear(other.name, other.board.local.heartbeat)
            for peer, heard in list(node.heard.items()):
                if now - heard > (SILENCE_SECONDS if peer in self.nodes else 2 * TICK):
                    node.lose(peer)
        self._timer = self.loop.call_later(TICK, self._tick)

    async def until(self, condition, seconds):
        deadline = aio.now() + seconds
        while not (self.errors or condition()):
            assert aio.now() < deadline, f"still waiting after {seconds} s:\n{self.describe()}"
            await asyncio.sleep(TICK)
        if self.errors:
            raise self.errors[0]

    def describe(self):
        lines = []
        for name, node in self.nodes.items():
            lines.append(f"{name} span={node.span} obstacle={node.board.view.obstacle}")
            for stage, held in sorted(node.board.local.holdings.items()):
                tip = held.tip
                lines.append(
                    f"  stage {stage}: {tip.hash[:6]} of {str(tip.parent)[:6]} rank={tip.rank[:4]} round={tip.round} "
                    f"anchor={tip.anchor.hash[:6]} ready={held.ready} leading={held.leading} tokens={held.tokens}"
                )
        return "\n".join(lines)

    async def close(self):
        self._timer.cancel()
        for name in list(self.nodes):
            self.kill(name)
        await aio.cancel(asyncio.all_tasks() - {asyncio.current_task()})

"""Takes a microbatch through this peer's span and on to the next peer, and brings its gradient back."""

import asyncio
import logging
import math
from typing import Protocol

import numpy as np

from swarm_node import aio
from swarm_node.codecs import tensors
from swarm_node.config.run import Run
from swarm_node.errors import BadData
from swarm_node.net.rpc import Caller, CallFailed, Calls
from swarm_node.pipeline.messages import MAX_ACTIVATION, MAX_GRADIENT, MICROBATCH, Microbatch, Outcome
from swarm_node.pipeline.meter import Meter
from swarm_node.pipeline.router import Router, Timing, smooth
from swarm_node.pipeline.span import Inputs, Span
from swarm_node.replica.compute import Compute, OutOfMemory, Priority, is_out_of_memory
from swarm_node.roster.board import Board

log = logging.getLogger(__name__)

BUSY, NO_ROUTE = Outcome(status="busy"), Outcome(status="no-route")
_ATTEMPTS = 8
_ROUTE_SECONDS = 60


def microbatch_bytes(run: Run) -> int:
    shape = (run.config.training.microbatch_size, run.config.data.sequence_length, run.model.width)
    labels = run.config.microbatch_tokens * run.data.token_bytes
    return tensors.encoded_size(run.config.compression.activations, shape) + labels


class Host(Protocol):
    """What a worker tells the peer that it runs in."""

    def worked(self) -> None: ...

    def suspect(self, peer: str) -> None: ...

    def ran_out_of_memory(self) -> None: ...

    def crashed(self, error: Exception) -> None: ...


class Worker:
    def __init__(self, span: Span, board: Board, calls: Calls, compute: Compute, meter: Meter, host: Host) -> None:
        self.span = span
        self.capacity = 1
        self.in_flight = 0
        self.service: float | None = None
        self.speed: float | None = None
        self.closed = False
        self.freed = aio.Signal()
        self._board = board
        self._calls = calls
        self._compute = compute
        self._meter = meter
        self._host = host
        self._run = board.run
        self._router = Router(self._run.config.training.microbatches_per_step)
        self._loop = asyncio.get_running_loop()
        self._codecs = self._run.config.compression
        self._activation_bytes = tensors.encoded_size(self._codecs.activations, span.shape)
        self._gradient_bytes = tensors.encoded_size(self._codecs.gradients, span.shape)
        self._label_type = np.dtype(f"<u{self._run.data.token_bytes}")
        self._timed = 0

    def window(self) -> int:
        """How many microbatches the first stage should have under way."""
        training, first = self._run.config.training, self._board.view.best[0]
        if self.span.ends_model:
            return 2  # the second only waits its turn, so that the compute thread never does
        if training.in_flight or first is None:
            return min(training.in_flight or 1, self.capacity)
        servers = self._board.view.servers(self.span.hi, first.anchor)
        return min(self._router.window(servers, self.service, aio.now()), self.capacity)

    def _can_serve(self, request: Microbatch) -> bool:
        if self.closed or not self.span.lo <= request.stage < self.span.hi:
            return False
        held = [self._board.own.holdings.get(stage) for stage in range(request.stage, self.span.hi)]
        return all(h is not None and h.ready and h.tip.anchor.is_near(request.anchor) for h in held)

    async def serve(self, caller: Caller, request: Microbatch) -> Outcome:
        arrived = aio.now()
        if request.stage == 0 or self.in_flight >= self.capacity:
            return BUSY
        data = memoryview(request.payload)
        activations, labels = data[: self._activation_bytes], data[self._activation_bytes :]
        if len(labels) != self._run.config.microbatch_tokens * self._label_type.itemsize:
            raise BadData("a microbatch of the wrong size")
        targets = np.frombuffer(labels, self._label_type).astype(np.int64).reshape(self.span.shape[:2])
        if targets.max() >= self._run.model.vocab_size:
            raise BadData("a label outside the vocabulary")
        if tensors.check(self._codecs.activations, activations, self.span.shape) > MAX_ACTIVATION:
            raise BadData("absurdly large activations")
        outcome = await self.process(request, activations, targets)
        if outcome.status != "done":
            return outcome
        if request.train:
            self._meter.witness(caller.peer, self._run.config.microbatch_tokens, self._board.view.round)
        service = self.service or 0
        timing = {"held": aio.now() - arrived, "latency": service + self._router.latency, "service": service}
        return outcome.model_copy(update=timing)

    async def process(self, request: Microbatch, inputs: Inputs, targets: np.ndarray) -> Outcome:
        if not self._can_serve(request):
            return BUSY
        # The caller's count is fresher than the heartbeats', but it may not stray far from them.
        known = self._board.view.tokens
        self.span.swarm_tokens = max(known, min(request.swarm_tokens, known + self._run.config.diloco.tokens_per_round))
        self.in_flight += 1
        try:
            run = self._to_the_end if self.span.ends_model else self._through_the_next
            loss, gradient, seconds = await run(request, inputs, targets)
            if not (math.isfinite(loss) and 0 <= loss <= 1e6):
                return NO_ROUTE
            if request.train:
                self._record(request.stage, loss, seconds)
            if gradient and tensors.check(self._codecs.gradients, gradient, self.span.shape) > MAX_GRADIENT:
                return NO_ROUTE
            return Outcome(status="done", loss=loss, payload=gradient)
        except (_NoRoute, BadData):  # our own overflow is nobody else's fault
            return NO_ROUTE
        except OutOfMemory:
            self._host.ran_out_of_memory()
            return BUSY
        except Exception as error:
            self._host.crashed(error)
            return NO_ROUTE
        finally:
            self.in_flight -= 1
            self.freed.notify()

    def _record(self, entry: int, loss: float, seconds: float) -> None:
        tokens = self._run.config.microbatch_tokens
        self._timed += 1
        self.service = seconds if self._timed <= 2 else smooth(self.service, seconds)  # the first includes warm-up
        if self._timed > 4:
            speed = tokens * sum(s.cost for s in self._run.model.stages[entry : self.span.hi]) / max(seconds, 1e-6)
            self.speed = speed if self.speed is None else self.speed + 0.02 * (speed - self.speed)
        self._meter.count(tokens, loss)
        self._host.worked()

    def _step(self) -> None:
        try:
            self.span.step()
        except Exception as error:
            if is_out_of_memory(error):
                self._loop.call_soon_threadsafe(self._host.ran_out_of_memory)
            else:
                self._loop.call_soon_threadsafe(self._host.crashed, error)

    async def _to_the_end(self, request: Microbatch, inputs: Inputs, targets: np.ndarray) -> tuple[float, bytes, float]:
        (loss, gradient), seconds = await self._compute.timed(
            Priority.FORWARD, lambda: self.span.to_the_end(request.stage, inputs, targets, request.train), self._step
        )
        return float(loss), b"" if gradient is None else gradient.numpy().tobytes(), seconds

    async def _through_the_next(
        self, request: Microbatch, inputs: Inputs, targets: np.ndarray
    ) -> tuple[float, bytes, float]:
        (flight, activations), forward_seconds = await self._compute.timed(
            Priority.FORWARD, lambda: self.span.forward(request.stage, inputs, targets, request.train)
        )
        try:
            if tensors.check(self._codecs.activations, activations.numpy().data, self.span.shape) > MAX_ACTIVATION:
                raise _NoRoute
            payload = b"".join((activations.numpy().data, targets.astype(self._label_type).tobytes()))
            reply = await self._call_next(request.model_copy(update={"stage": self.span.hi, "payload": payload}))
        except BaseException:
            self._compute.submit(lambda: self.span.abandon(flight))
            raise
        if not request.train:
            self._compute.submit(lambda: self.span.abandon(flight))
            return reply.loss, b"", forward_seconds
        gradient, seconds = await self._compute.timed(
            Priority.BACKWARD, lambda: self.span.backward(flight, memoryview(reply.payload)), self._step
        )
        return reply.loss, b"" if gradient is None else gradient.numpy().tobytes(), forward_seconds + seconds

    async def _call_next(self, request: Microbatch) -> Outcome:
        """Try the next stage's replicas with the activations that we still hold."""
        deadline, failures, dead_ends = aio.now() + _ROUTE_SECONDS + 20 * self._router.latency, 0, set()
        while failures < _ATTEMPTS and aio.now() < deadline and not self.closed:
            servers = [p for p in self._board.view.servers(self.span.hi, request.anchor) if p not in dead_ends]
            if not servers:
                break
            peer = self._router.choose(servers, aio.now())
            if peer is None:
                await self.freed.wait(0.05)
                continue
            reply = await self._call(peer, request)
            self.freed.notify()
            if reply is None:
                failures += 1
                self._meter.duplicates += 1  # it may have been trained on before the failure
            elif reply.status == "done":
                return reply
            elif reply.status == "no-route":
                dead_ends.add(peer)
        raise _NoRoute

    async def _call(self, peer: str, request: Microbatch) -> Outcome | None:
        started = aio.now()
        try:
            reply = await self._calls.call(peer, MICROBATCH, request, self._router.deadline(peer), self._gradient_bytes)
            has_gradient = reply.status == "done" and request.train
            if has_gradient and tensors.check(self._codecs.gradients, reply.payload, self.span.shape) > MAX_GRADIENT:
                raise BadData("an absurdly large gradient")
        except (CallFailed, BadData) as error:
            log.debug("microbatch failed: %s", error)
            self._router.failed(peer, aio.now())
            self._host.suspect(peer)
            return None
        if reply.status != "done":
            self._router.declined(peer, aio.now())
        elif not request.train:
            self._router.release(peer)
        else:
            self._router.answered(peer, aio.now() - started, Timing(reply.held, reply.latency, reply.service))
            self._meter.witness(peer, self._run.config.microbatch_tokens, self._board.view.round)
        return reply

    def forget_the_departed(self) -> None:
        self._router.keep_only(self._board.view.beats)


class _NoRoute(Exception):
    pass

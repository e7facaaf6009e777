"""The one thread that touches the model. The event loop hands it jobs, and stays free for the network."""

import asyncio
import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Priority(IntEnum):
    OUTER = 0
    BACKWARD = 1  # frees memory and a weight version, and ends a microbatch's staleness
    FORWARD = 2


class OutOfMemory(Exception):
    pass


def is_out_of_memory(error: BaseException) -> bool:
    allocation = isinstance(error, RuntimeError) and any(s in str(error) for s in ("allocate memory", "ALLOC_FAILED"))
    return allocation or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Compute:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._done_seconds = 0.0
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.PriorityQueue[tuple[int, int, Callable[[], None] | None]] = queue.PriorityQueue()
        self._order = itertools.count()
        self._started: float | None = None
        self._thread = threading.Thread(target=self._work, args=(torch.get_num_threads(),), name="compute", daemon=True)
        self._thread.start()

    @property
    def seconds_on_job(self) -> float:
        started = self._started
        return 0 if started is None else time.monotonic() - started

    @property
    def busy_seconds(self) -> float:
        return self._done_seconds + self.seconds_on_job

    def submit(self, job: Callable[[], None]) -> None:
        """For tidying up, which nobody waits for."""
        self._jobs.put((Priority.OUTER, next(self._order), job))

    async def run(self, priority: Priority, job: Callable[[], T]) -> T:
        return (await self.timed(priority, job))[0]

    async def timed(
        self, priority: Priority, job: Callable[[], T], then: Callable[[], None] | None = None
    ) -> tuple[T, float]:
        """The job's result, once the device has finished it, and the seconds that it took there.

        `then` runs before any other job but after the result has left, so that nobody waits for it.
        """
        future: asyncio.Future[Any] = self._loop.create_future()

        def work() -> None:
            start = self._mark()
            try:
                outcome = job(), start, self._mark()
            except Exception as error:
                self._deliver(future, OutOfMemory() if is_out_of_memory(error) else error)
                return
            self._deliver(future, outcome)
            if then:
                then()

        self._jobs.put((priority, next(self._order), work))
        result, start, end = await future
        if isinstance(end, float):
            return result, end - start
        if not end.query():
            await asyncio.to_thread(end.synchronize)
        return result, start.elapsed_time(end) / 1000

    def _mark(self) -> Any:
        if self.device.type != "cuda":
            return time.monotonic()
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        return event

    def _deliver(self, future: "asyncio.Future[Any]", outcome: object) -> None:
        def resolve() -> None:
            if future.done():
                return
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(resolve)

    def _work(self, threads: int) -> None:
        torch.set_num_threads(threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        while work := self._jobs.get()[2]:
            self._started = started = time.monotonic()
            work()
            del work  # it may be the last hold on a microbatch's activations
            self._started = None
            self._done_seconds += time.monotonic() - started

    def stop(self) -> None:
        self._jobs.put((-1, 0, None))

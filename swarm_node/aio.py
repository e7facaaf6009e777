"""Small asyncio parts that several layers share."""

import asyncio
import concurrent.futures
import contextlib
import math
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_CANCEL_AGAIN_SECONDS = 10
_tidying: set["asyncio.Task[Any] | None"] = set()  # inside `cancel`; interrupted, they would skip the rest of a finally


def now() -> float:
    """The loop's clock: monotonic, and virtual in simulations."""
    return asyncio.get_running_loop().time()


class Signal:
    """Wakes everyone who waits for something to change."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[None], None] = {}
        self._last_paced = -math.inf
        self._delayed: asyncio.TimerHandle | None = None

    def notify(self) -> None:
        if self._delayed:
            self._delayed.cancel()
            self._delayed = None
        for future in self._waiting:
            _resolve(future)

    def notify_paced(self, seconds: float) -> None:
        """At once, unless the last such wake-up was less than `seconds` ago. One wake-up then serves all since."""
        if self._delayed or all(future.done() for future in self._waiting):
            return
        if (delay := self._last_paced + seconds - now()) > 0:
            self._delayed = asyncio.get_running_loop().call_later(delay, self._end_delay)
        else:
            self._end_delay()

    def _end_delay(self) -> None:
        self._last_paced = now()
        self.notify()

    async def wait(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(seconds, _resolve, future)
        self._waiting[future] = None
        try:
            await future
        finally:
            timer.cancel()
            del self._waiting[future]


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


class Tasks:
    """Background tasks with one owner. `failure` ends with the first exception that any of them raises."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)

    async def failure(self) -> None:
        await asyncio.shield(self._failure)

    async def close(self) -> None:
        await cancel(self._running)
        if not self._failure.cancel() and not self._failure.cancelled():
            self._failure.exception()


async def cancel(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Again and again, since `wait_for` and `gather` drop a cancellation that meets their result or an error."""
    pending, me, loop = list(tasks), asyncio.current_task(), asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def ask(spared: Collection[object]) -> None:
        nonlocal timer
        for task in pending:
            if task not in spared:
                task.cancel()
        timer = loop.call_later(_CANCEL_AGAIN_SECONDS, ask, _tidying)

    ask(())
    _tidying.add(me)
    try:
        await asyncio.gather(*pending, return_exceptions=True)
    finally:
        _tidying.discard(me)
        timer.cancel()


async def first(*works: Awaitable[T]) -> T:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(tasks)


async def unless(stop: asyncio.Event, work: Awaitable[T]) -> T | None:
    """The work's result, or None if `stop` is set first."""

    async def stopped() -> None:
        await stop.wait()

    return await first(work, stopped())


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, for long work that must not keep the process alive after Ctrl-C."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def every(works: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(task for task in tasks if not task.done())


async def wait_for_most(tasks: Collection["asyncio.Future[Any]"], patience: Callable[[float], float]) -> None:
    """For more than half of the tasks, and then for the rest for `patience` of the seconds that those took."""
    started, pending = now(), set(tasks)
    while pending and 2 * len(pending) >= len(tasks):
        _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    if pending:
        await asyncio.wait(pending, timeout=patience(now() - started))


async def at_most(seconds: float, work: Awaitable[object]) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(work, seconds)


class Pace:
    """A token bucket that holds one second of its rate."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._due = 0.0

    async def spend(self, amount: float = 1) -> None:
        self._due = max(self._due, now() - 1) + amount / self._rate
        if (delay := self._due - now()) > 0:
            await asyncio.sleep(delay)

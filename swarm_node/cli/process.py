"""How a command runs as a process: its log, its signals, and its one-line errors."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

from swarm_node.errors import UserError
from swarm_node.text import printable

T = TypeVar("T")

_STOP_SECONDS = 9.5


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar takes over the stream, to print lines above itself.
        print(self.format(record), file=sys.stderr, flush=True)


def start_logging() -> None:
    handler = _Lines()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("swarm_node")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG if os.environ.get("SWARM_NODE_DEBUG") else logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def guarded(command: Callable[[], None]) -> None:
    start_logging()
    gc.set_threshold(100_000)  # importing torch makes millions of objects and no garbage
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command()
    except UserError as error:
        print(f"error: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        sys.exit(1)
    except OSError as error:
        place = f" {printable(str(error.filename))}:" if error.filename else ""
        print(
            f"error:{place} {error.strerror or error}. Check the path, its rights and the free space.", file=sys.stderr
        )
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def run_async(work: Awaitable[T]) -> T:
    import uvloop

    async def main() -> T:
        return await work

    return uvloop.run(main())


def run_node(node: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """SIGTERM or Ctrl-C asks the node to stop. A second one, or ten seconds, ends it at once."""

    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def on_signal() -> None:
            if stop.is_set():
                _end_now(130)
            stop.set()
            loop.call_later(_STOP_SECONDS, _end_now, 0)

        def watch_parent(pid: int) -> None:
            if os.getppid() == pid:
                loop.call_later(1, watch_parent, pid)
            elif not stop.is_set():
                on_signal()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup keeps its meaning
                loop.add_signal_handler(number, on_signal)
        if parent := os.environ.get("SWARM_NODE_PARENT"):  # `local`, which may have been killed
            watch_parent(int(parent))
        await node(stop)
        _end_now(0)

    gc.freeze()  # else each full collection holds up the loop and the compute thread for a quarter of a second
    gc.set_threshold(700)
    run_async(main())


def _end_now(code: int) -> None:
    """Without waiting for a thread that is deep in a kernel or a download. Everything on disk is whole at all times."""
    import psutil

    for child in psutil.Process().children():
        child.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)

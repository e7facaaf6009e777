"""Starting, pinning, slowing and stopping the processes that a benchmark measures."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import psutil

from tests.netlab import Host

ROOT = Path(__file__).resolve().parent.parent


class Failed(Exception):
    """A side died, stalled or did not do what was being measured."""


@dataclass(frozen=True)
class Place:
    """Where a process runs. With no cores it may use any; with no host it is in the machine's own namespace."""

    cores: tuple[int, ...] = ()
    host: Host | None = None
    ip: str = "127.0.0.1"


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[str]
    log: Path

    def failure(self, what: str) -> Failed:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        return Failed(f"{self.log.stem} {what}\n{tail}")


@contextmanager
def python(arguments: Sequence[str], place: Place, log: Path, piped: bool = False) -> Iterator[Child]:
    """Run `python -m ARGUMENTS` on one thread, and end it and its descendants on exit."""
    # pdeathsig: a benchmark that is killed leaves nothing training.
    argv = ["setpriv", "--pdeathsig", "TERM", sys.executable, "-m", *arguments]
    if place.cores:
        argv = ["taskset", "--cpu-list", ",".join(map(str, place.cores)), *argv]
    with (
        log.open("w") as output,
        subprocess.Popen(
            place.host.command(argv) if place.host else argv,
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else output,
            stderr=output,
            text=True,
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Child(process, log)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=12)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def throttled(pid: int, share: float) -> Iterator[None]:
    """Hold a process to `share` of one core, in pauses too short to look like a fault. This needs no cgroup."""
    target, done = psutil.Process(pid), threading.Event()

    def regulate() -> None:
        credit, used, then = 0.0, sum(target.cpu_times()[:2]), monotonic()
        with suppress(psutil.NoSuchProcess):
            while not done.wait(0.01):
                total, now = sum(target.cpu_times()[:2]), monotonic()
                # Capped, because a slow machine cannot save up the time that it sat idle.
                credit = min(credit + share * (now - then) - (total - used), 0.02)
                used, then = total, now
                target.send_signal(signal.SIGCONT if credit >= 0 else signal.SIGSTOP)
            target.resume()

    thread = threading.Thread(target=regulate, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

"""How a worker talks to the benchmark: JSON lines, requests on stdin and answers on stdout."""

import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from benchmarks.workload import Workload


def send(message: object) -> None:
    print(json.dumps(message), flush=True)


def setup() -> tuple[Workload, dict[str, Any]]:
    """The workload and this worker's own settings, from the first request."""
    # hivemind's forked children outlive their parent otherwise. The benchmark gave each worker a group of its own.
    if os.getpgrp() == os.getpid():
        group = os.getpid()
        signal.signal(signal.SIGTERM, lambda *_: os.killpg(group, signal.SIGKILL))
    settings = json.loads(sys.stdin.readline())
    return Workload(**settings.pop("workload")), settings


def serve(time_steps: Callable[[int], float]) -> None:
    """Answer each number of optimizer steps with the seconds that they took, until stdin closes."""
    for line in sys.stdin:
        send(time_steps(int(line)))

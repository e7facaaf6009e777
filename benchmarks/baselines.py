"""The sides that are not swarm-node. Their workers stay up, idle, between measurements."""

import json
import select
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks import processes
from benchmarks.processes import Child, Place
from benchmarks.workload import Workload

ANSWER_SECONDS = 600


def _send(worker: Child, message: object) -> None:
    assert worker.process.stdin
    try:
        print(json.dumps(message), file=worker.process.stdin, flush=True)
    except BrokenPipeError:
        raise worker.failure("exited") from None


def _receive(worker: Child) -> Any:
    assert worker.process.stdout
    if not select.select([worker.process.stdout], [], [], ANSWER_SECONDS)[0]:
        raise worker.failure(f"gave no answer in {ANSWER_SECONDS} s")
    if not (line := worker.process.stdout.readline()):
        raise worker.failure("exited")
    return json.loads(line)


class Baseline:
    """Warmed-up workers that take whole optimizer steps, together or each on a model of its own."""

    def __init__(self, workers: Sequence[Child], workload: Workload, one_model: bool) -> None:
        self._workers, self._workload, self._one_model = workers, workload, one_model
        self._step_seconds = max(self._time(1))
        if self._step_seconds < 3:  # start-up costs weigh on a short first step
            self._step_seconds = max(self._time(2)) / 2

    def _time(self, steps: int) -> list[float]:
        for worker in self._workers:
            _send(worker, steps)
        return [_receive(worker) for worker in self._workers]

    def tokens_per_second(self, window: float) -> float:
        steps = max(1, round(window / self._step_seconds))
        seconds = self._time(steps)
        self._step_seconds = max(seconds) / steps
        rates = [steps * self._workload.step_tokens / taken for taken in seconds]
        return min(rates) if self._one_model else sum(rates)


class Launcher:
    """Starts baselines, which live until `stack` closes."""

    def __init__(self, stack: ExitStack, folder: Path, workload: Workload) -> None:
        self._stack, self._folder, self._workload = stack, folder, workload

    def _start(self, program: str, name: object, place: Place, **settings: object) -> Child:
        log = self._folder / f"{program}-{name}.log"
        worker = self._stack.enter_context(processes.python([f"benchmarks.workers.{program}"], place, log, piped=True))
        _send(worker, {"workload": asdict(self._workload), **settings})
        return worker

    def plain(self, places: Sequence[Place]) -> Baseline:
        workers = [self._start("plain", index, place) for index, place in enumerate(places)]
        return Baseline(workers, self._workload, one_model=False)

    def pipelining(self, places: Sequence[Place]) -> Baseline:
        store, interface = str(self._folder / "store"), "lo" if places[0].ip == "127.0.0.1" else "eth0"
        workers = [
            self._start("pipelining", rank, place, rank=rank, store=store, interface=interface)
            for rank, place in enumerate(places)
        ]
        return Baseline(workers, self._workload, one_model=True)

    def hivemind(self, places: Sequence[Place]) -> Baseline:
        peers: list[str] = []
        for stage, place in enumerate(places):
            peers += _receive(self._start("experts", stage, place, stage=stage, ip=place.ip, peers=peers))
        # Beside the first stage, so that only the cut crosses the link.
        place = replace(places[0], cores=places[0].cores + places[1].cores)
        in_flight = 4 if place.ip == "127.0.0.1" else 8  # a long link takes more to keep full
        trainer = self._start("experts", "trainer", place, ip=place.ip, peers=peers, in_flight=in_flight)
        return Baseline([trainer], self._workload, one_model=True)

"""Turns a seed's stream of statuses into its history and its metrics files."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from swarm_node.dashboard.events import events_between
from swarm_node.dashboard.files import Sample, TensorBoard, append_line
from swarm_node.dashboard.history import History
from swarm_node.node.status import Status
from swarm_node.store.files import write_atomically

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 10


class Recorder:
    """It touches the folder only once it has been given a status, by when the seed holds the folder's lock."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        self.status: Status | None = None
        self.history: History | None = None
        self._folder = folder
        self._clock = clock
        self._tensorboard = TensorBoard(folder / "tensorboard")
        self._written: Sample | None = None
        self._failing: set[str] = set()

    def add(self, status: Status) -> None:
        now = self._clock()
        self.history = self.history or History.load(self._folder / "history.json", status.run)
        events = events_between(self.status, status, now)
        self.history.add(status, events)
        self.status = status
        sample = Sample.of(status, now)
        if events or self._is_due(sample):
            self._write(sample)

    def close(self) -> None:
        if self.status and self._written and self.status.tokens != self._written.tokens:
            self._write(Sample.of(self.status, self._clock()))

    def _is_due(self, sample: Sample) -> bool:
        last = self._written
        if last is None or sample.validation_round != last.validation_round:
            return True
        return sample.tokens != last.tokens and abs(sample.time - last.time) >= _SAMPLE_SECONDS

    def _write(self, sample: Sample) -> None:
        assert self.history
        self._written, history = sample, self.history.model_dump_json().encode()
        self._attempt("metrics.jsonl", lambda path: append_line(path, sample))
        self._attempt("tensorboard", lambda _: self._tensorboard.write(sample))
        self._attempt("history.json", lambda path: write_atomically(path, history, durable=False))

    def _attempt(self, name: str, write: Callable[[Path], None]) -> None:
        try:
            write(self._folder / name)
        except OSError as error:
            if name not in self._failing:
                log.warning("Cannot write %s: %s. The run goes on without it.", self._folder / name, error.strerror)
            self._failing.add(name)
        else:
            self._failing.discard(name)

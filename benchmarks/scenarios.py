"""What the throughput benchmark measures. A scenario yields samples, and raises Skipped if it cannot run here."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from benchmarks import processes, swarm
from benchmarks.baselines import Baseline, Launcher
from benchmarks.processes import Failed, Place
from benchmarks.workload import Workload
from tests.netlab import Lab

HOME_MBIT, HOME_ROUND_TRIP_MS = 20, 100
START_MBIT = 1000  # a swarm's one-time downloads are not part of its steady state
SWEEP_MBIT = (100, 10, 5, 2.5)
REPLICA_STEPS = 10
SLOW_SHARE = 0.25

PLAIN, PIPELINING, HIVEMIND, SWARM = "plain PyTorch", "pipelining 1F1B", "hivemind experts", "swarm-node"
SWARM_IN_BF16 = f"{SWARM}, bf16"
BF16: dict[str, object] = {"compression.activations": "bf16", "compression.gradients": "bf16"}  # the others' bytes
RATE, SHARE, IDLE, BYTES = "tokens/s", "share", "idle share", "bytes an element"
SLOW = "slow replica's tokens"


class Skipped(Exception):
    """Why a scenario cannot run on this machine."""


@dataclass(frozen=True)
class Sample:
    side: str
    values: dict[str, float]
    mbit: float | None = None


def _speed(side: str, rate: float, ceiling: float, mbit: float | None = None) -> Sample:
    return Sample(side, {RATE: rate, SHARE: rate / ceiling}, mbit)


class Bench:
    """The cores, hosts and idle baselines that scenarios share. They last until `stack` closes."""

    def __init__(self, stack: ExitStack, workload: Workload, repeats: int, window: float, round_steps: int) -> None:
        self.workload, self.repeats, self.window, self.round_steps = workload, repeats, window, round_steps
        self.on_cpu = workload.device == "cpu"
        self.notes: set[str] = set()
        self._stack = stack
        self._baselines: dict[tuple[object, ...], Baseline] = {}
        cores = sorted(os.sched_getaffinity(0))
        # On a card the cores only feed it, and must not be what limits a side.
        each = 1 if self.on_cpu else min(4, len(cores) // 2)
        self.cores = tuple(cores[:each]), tuple(cores[each : 2 * each])
        self.all_cores = self.cores[0] + self.cores[1]

    @cached_property
    def lab(self) -> Lab:
        if reason := Lab.unavailable():
            raise Skipped(reason)
        return self._stack.enter_context(Lab())

    @cached_property
    def loopback(self) -> tuple[Place, ...]:
        """Two workers and a seed on one host."""
        host = None if Lab.unavailable() else self.lab.public_host()
        return tuple(Place(cores, host) for cores in (*self.cores, self.all_cores))

    @cached_property
    def homes(self) -> tuple[Place, ...]:
        """Two workers, each on a link of its own, and a seed in a data centre."""
        hosts = [self.lab.public_host(START_MBIT, HOME_ROUND_TRIP_MS / 4) for _ in self.cores] + [
            self.lab.public_host()
        ]
        return tuple(Place(cores, h, h.ip) for cores, h in zip((*self.cores, self.all_cores), hosts, strict=True))

    def shape(self, mbit: float) -> None:
        for place in self.homes[:2]:
            assert place.host
            place.host.shape(mbit)

    def _baseline(self, launch: Callable[..., Baseline], places: Sequence[Place], workload: Workload) -> Baseline:
        key = (launch, *places, workload)
        if key not in self._baselines:
            folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            self._baselines[key] = launch(Launcher(self._stack, folder, workload), places)
        return self._baselines[key]

    def plain(self, loops: int, workload: Workload | None = None) -> float:
        """The summed speed of plain loops that run at the same time. One loop has a card to itself."""
        places = [Place(cores) for cores in self.cores[: loops if self.on_cpu else 1]]
        # A loop repeats one step exactly, so it needs less time than the sides that overlap work.
        return self._baseline(Launcher.plain, places, workload or self.workload).tokens_per_second(self.window / 2)

    def alternatives(self, places: Sequence[Place]) -> dict[str, Baseline]:
        sides = {}
        if self.on_cpu:
            sides[PIPELINING] = self._baseline(Launcher.pipelining, places[:2], self.workload)
        else:
            self.notes.add(f"{PIPELINING} skipped: gloo sends no CUDA tensors, and NCCL needs a card for each rank.")
        if places[0].host:
            sides[HIVEMIND] = self._baseline(Launcher.hivemind, places[:2], self.workload)
        else:
            self.notes.add(f"{HIVEMIND} skipped: it runs only in a namespace, and {Lab.unavailable()}.")
        return sides

    @contextmanager
    def start_swarm(
        self, seed: Place, spans: Sequence[tuple[Place, int, int]], settings: dict[str, object] | None = None
    ) -> Iterator[swarm.Swarm]:
        rounds = {"diloco.tokens_per_round": self.round_steps * self.workload.step_tokens} if self.round_steps else {}
        with (
            tempfile.TemporaryDirectory(prefix="bench-") as folder,
            swarm.start(Path(folder), self.workload, seed, spans, {**rounds, **(settings or {})}) as running,
        ):
            yield running

    def halves(self, places: Sequence[Place]) -> list[tuple[Place, int, int]]:
        middle = self.workload.blocks // 2
        return [(places[0], 0, middle), (places[1], middle, self.workload.blocks)]

    def warm_up(self, running: swarm.Swarm, mbit: float | None = None) -> None:
        """Past the first optimizer step, which allocates, and the first downloads; on a link that TCP has learnt."""
        running.train(1 / self.workload.microbatches_per_step)
        running.await_downloads()
        if mbit:
            self.shape(mbit)
            running.train(0.5)
        if self.round_steps:
            running.await_mid_round(self.round_steps)

    def swarm_window(self, running: swarm.Swarm, seconds: float | None = None) -> swarm.Window:
        return running.window(running.peers[0], time.time(), seconds or self.window, max(1, self.round_steps))

    def swarm_speed(self, running: swarm.Swarm, seconds: float) -> float:
        return swarm.tokens_per_second(self.swarm_window(running, seconds))

    def swarm_sample(self, running: swarm.Swarm, ceiling: float, mbit: float | None = None) -> Sample:
        """With the first peer's idle share, which shows what the swarm costs however noisy the ceiling is."""
        window = self.swarm_window(running)
        rate = swarm.tokens_per_second(window)
        return Sample(SWARM, {RATE: rate, SHARE: rate / ceiling, IDLE: swarm.idle_share(window)}, mbit)


def _two_stages(bench: Bench, places: Sequence[Place], mbit: float | None) -> Iterator[Sample]:
    others = bench.alternatives(places)
    swarms: dict[str, dict[str, object]] = {SWARM: {}}
    if mbit and not bench.round_steps:
        swarms[SWARM_IN_BF16] = BF16
    # A swarm cannot pause for the other sides' turns, so each repeat starts a new one.
    for _ in range(bench.repeats):
        ceiling = bench.plain(2)
        yield _speed(PLAIN, ceiling, ceiling, mbit)
        for side, settings in swarms.items():
            if mbit:
                bench.shape(START_MBIT)
            with bench.start_swarm(places[2], bench.halves(places), settings) as running:
                bench.warm_up(running, mbit)
                yield replace(bench.swarm_sample(running, ceiling, mbit), side=side)
        for side, baseline in others.items():
            yield _speed(side, baseline.tokens_per_second(bench.window), ceiling, mbit)


def loopback(bench: Bench) -> Iterator[Sample]:
    """2 stages on loopback"""
    return _two_stages(bench, bench.loopback, None)


def home(bench: Bench) -> Iterator[Sample]:
    """2 stages on the home link"""
    return _two_stages(bench, bench.homes, HOME_MBIT)


def single(bench: Bench) -> Iterator[Sample]:
    """one peer with the whole model"""
    peer, _, seed = bench.loopback
    for _ in range(bench.repeats):
        ceiling = bench.plain(1)
        yield _speed(PLAIN, ceiling, ceiling)
        with bench.start_swarm(seed, [(peer, 0, bench.workload.blocks)]) as running:
            bench.warm_up(running)
            yield bench.swarm_sample(running, ceiling)


def replicas(bench: Bench) -> Iterator[Sample]:
    """2 whole-model replicas on the home link, 10 inner steps a round"""
    *homes, seed = bench.homes
    ceiling = bench.plain(2)
    yield _speed(PLAIN, ceiling, ceiling, HOME_MBIT)
    bench.shape(START_MBIT)
    settings: dict[str, object] = {"diloco.tokens_per_round": 2 * REPLICA_STEPS * bench.workload.step_tokens}
    with bench.start_swarm(seed, [(place, 0, bench.workload.blocks) for place in homes], settings) as running:
        bench.warm_up(running, HOME_MBIT)
        running.await_mid_round(REPLICA_STEPS)
        for _ in range(bench.repeats):
            since = time.time()
            windows = [running.window(peer, since, bench.window, REPLICA_STEPS) for peer in running.peers]
            if not all(swarm.change(window, "round") for window in windows):
                raise Failed(f"no outer step was committed within {REPLICA_STEPS} inner steps")
            rate = sum(map(swarm.tokens_per_second, windows))
            idle = statistics.mean(map(swarm.idle_share, windows))
            yield Sample(SWARM, {RATE: rate, SHARE: rate / ceiling, IDLE: idle}, HOME_MBIT)


def uneven(bench: Bench) -> Iterator[Sample]:
    """a stage whose replicas differ 4 times in speed"""
    if not bench.on_cpu:
        raise Skipped("a peer is slowed by limiting its CPU time, which does not slow a card")
    # Two cores: one for the fast replica, and one for the slow replica and a first stage short enough to feed both.
    fast, shared, seed = bench.loopback
    blocks = bench.workload.blocks
    cut = blocks // 4
    stage = replace(bench.workload, blocks=blocks - cut)
    total = (1 + SLOW_SHARE) * statistics.median(bench.plain(1, stage) for _ in range(bench.repeats))
    yield _speed(PLAIN, total, total)
    spans = [(shared, 0, cut), (fast, cut, blocks), (shared, cut, blocks)]
    with bench.start_swarm(seed, spans, {"model.stages": 4}) as running:
        running.wait(lambda: running.peers[2].latest()["tokens"])
        with processes.throttled(running.peers[2].child.process.pid, SLOW_SHARE):
            running.train(2)  # for the router to learn the speeds
            for _ in range(bench.repeats):
                # Longer, since the slow replica finishes only a few microbatches in an ordinary window.
                window = bench.swarm_window(running, 3 * bench.window)
                rate, (of_fast, of_slow) = (
                    swarm.tokens_per_second(window),
                    (p.during(window) for p in running.peers[1:]),
                )
                slow = swarm.change(of_slow, "tokens") / swarm.change(window, "tokens")
                yield Sample(SWARM, {RATE: rate, SHARE: rate / total, IDLE: swarm.idle_share(of_fast), SLOW: slow})


def codecs(bench: Bench) -> Iterator[Sample]:
    """pipeline bytes, with headers and labels"""
    # From a whole run, where nothing is in flight at the end. The count does not vary, so it is taken once.
    for codec in ("uint8", "uint4"):
        settings: dict[str, object] = {"compression.activations": codec, "compression.gradients": codec}
        settings["training.total_tokens"] = bench.workload.step_tokens
        settings["data.validation_fraction"] = 0  # its microbatches would count as bytes, and not as elements
        with bench.start_swarm(bench.loopback[2], bench.halves(bench.loopback), settings) as running:
            totals = running.finish()
        elements = 2 * totals[0]["tokens"] * bench.workload.width  # activations out, gradients back
        yield Sample(f"{SWARM}, {codec}", {BYTES: sum(peer["bytes_sent"]["pipeline"] for peer in totals) / elements})


def sweep(bench: Bench) -> Iterator[Sample]:
    """2 stages, 100 ms apart"""
    places, window = bench.homes, bench.window / 2
    bench.shape(START_MBIT)
    others, ceiling = bench.alternatives(places), bench.plain(2)
    with bench.start_swarm(places[2], bench.halves(places)) as running:
        bench.warm_up(running)
        for mbit in SWEEP_MBIT:
            bench.shape(mbit)
            running.train(0.5)
            yield _speed(SWARM, bench.swarm_speed(running, window), ceiling, mbit)
    for side, baseline in others.items():
        for mbit in SWEEP_MBIT:
            bench.shape(mbit)
            yield _speed(side, baseline.tokens_per_second(0 if mbit < HOME_MBIT else window), ceiling, mbit)


SCENARIOS = {scenario.__name__: scenario for scenario in (loopback, home, single, replicas, uneven, codecs, sweep)}

"""What this machine can host, within the limits that its volunteer set."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from swarm_node.config.run import Run
from swarm_node.errors import UserError
from swarm_node.model.device import common_precision, free_memory
from swarm_node.model.memory import MemoryPlanner
from swarm_node.placement import Span
from swarm_node.settings import Resources
from swarm_node.team.crew import Crew
from swarm_node.text import size_text

MAX_IN_FLIGHT = 16
_FEWEST_IN_FLIGHT = 2
_SHARE_OF_FREE = 0.9
# Three states of weights and momentum, the optimizer twice while it is replaced, and recent deltas.
_DISK_BYTES_AN_ELEMENT = 3 * 8 + 2 * 8 + 10
_CACHE_BYTES = 1 << 30


@dataclass(frozen=True)
class Load:
    in_flight: int
    recompute: bool


class Capacity:
    def __init__(self, run: Run, resources: Resources, devices: list[torch.device], folder: Path) -> None:
        self.devices = devices
        self.crew = Crew.of(run, resources, devices) if len(devices) > 1 else None
        self.precision = common_precision(run.config.training.precision, devices)
        self._run = run
        self._resources = resources
        self._lightest = False
        parallel = self.crew.parallel if self.crew else "data"
        self._planner = MemoryPlanner(run, devices[0].type, self.precision, len(devices), parallel)
        self._memory = _limit(resources.memory, min(map(free_memory, devices)))
        self._ram = _limit(resources.ram, free_memory(torch.device("cpu")))
        ours = sum(path.stat().st_size for path in folder.glob("blobs/*"))
        self._disk = _limit(resources.disk, shutil.disk_usage(folder).free + ours)
        self.cache_bytes = min(_CACHE_BYTES, self._disk // 8)
        self._too_long: list[Span] = []
        self.pinned = self._pinned_span()
        if self.pinned and (problem := self._problem(self.pinned, Load(1, True))):
            raise UserError(f"Blocks {self._blocks(self.pinned)} do not fit: {problem}, or choose fewer --blocks.")
        if not self.pinned and not any(hi > lo for lo, hi in enumerate(self.reach())):
            raise UserError(self._why_nothing_fits())

    def _blocks(self, span: Span) -> str:
        return f"{self._run.boundaries[span[0]]}:{self._run.boundaries[span[1]]}"

    def _pinned_span(self) -> Span | None:
        blocks, bounds = self._resources.blocks, self._run.boundaries
        if blocks is None:
            return self._resources.stages
        if not set(blocks) <= set(bounds):
            listed = ", ".join(map(str, bounds))
            raise UserError(
                f"--blocks {blocks[0]}:{blocks[1]} cuts a stage or lies outside. The boundaries are {listed}."
            )
        return bounds.index(blocks[0]), bounds.index(blocks[1])

    def _problem(self, span: Span, load: Load) -> str | None:
        plan, stages = self._planner.plan(*span, load.in_flight, load.recompute), self._run.model.stages
        on_cpu = self.devices[0].type == "cpu"
        memory, ram = (len(self.devices) * plan.device + plan.host,) * 2 if on_cpu else (plan.device, plan.host)
        backup = max((stage.size for stage in stages[: span[0]] + stages[span[1] :]), default=0) // 2
        disk = _DISK_BYTES_AN_ELEMENT * (sum(stage.size for stage in stages[span[0] : span[1]]) + backup)
        for what, flag, need, have in (
            ("memory", "--memory", memory, self._memory),
            ("RAM", "--ram", ram, self._ram),
            ("disk", "--disk", disk, self._disk - self.cache_bytes),
        ):
            if need > have:
                return f"they need {size_text(need)} of {what} and may use {size_text(have)}. Free some or raise {flag}"
        return None

    def _allowed(self, lo: int, hi: int) -> bool:
        bounds, most = self._run.boundaries, self._resources.max_blocks
        failed = any(lo <= other_lo and other_hi <= hi for other_lo, other_hi in self._too_long)
        short_enough = most is None or bounds[hi] - bounds[lo] <= most
        in_flight = _FEWEST_IN_FLIGHT if hi - lo > 1 else 1
        return short_enough and not failed and self._problem((lo, hi), Load(in_flight, True)) is None

    def reach(self) -> list[int]:
        count = len(self._run.model.stages)
        if self.pinned:
            return [self.pinned[1] if lo == self.pinned[0] else lo for lo in range(count)]
        return [next((hi for hi in range(count, lo, -1) if self._allowed(lo, hi)), lo) for lo in range(count)]

    def _why_nothing_fits(self) -> str:
        stages = self._run.model.stages
        fewest = min(hi - lo for lo, hi in (stage.blocks for stage in stages))
        if self._resources.max_blocks is not None and self._resources.max_blocks < fewest:
            return f"--max-blocks {self._resources.max_blocks} is less than the smallest stage. Give at least {fewest}."
        lightest = min(range(len(stages)), key=lambda s: self._planner.plan(s, s + 1, 1, True).device)
        span = (lightest, lightest + 1)
        problem = self._problem(span, Load(1, True)) or "they are more than --max-blocks. Raise it"
        return (
            f"No stage of the model fits, not even blocks {self._blocks(span)}: {problem}, "
            "or ask the organiser for more stages."
        )

    def load_for(self, span: Span) -> Load:
        """Recomputation costs a third more time, so it is used only when the span does not fit without."""
        if self._lightest:
            return Load(_FEWEST_IN_FLIGHT, True)
        most = max(MAX_IN_FLIGHT, self._run.config.training.in_flight or 0)
        loads = [Load(n, recompute) for recompute in (False, True) for n in range(most, _FEWEST_IN_FLIGHT - 1, -1)]
        return next((load for load in loads if self._problem(span, load) is None), Load(1, True))

    def lighten(self) -> bool:
        """Whether a lighter load is left to try. One device tries those as it goes, but several must start again."""
        untried, self._lightest = not self._lightest, self.crew is not None
        return self._lightest and untried

    def rule_out(self, span: Span) -> None:
        """The plan was wrong, or another program took the memory. This overrides --blocks."""
        self._too_long.append(span)
        self.pinned, self._lightest = None, False

    def try_everything_again(self) -> None:
        self._too_long.clear()
        self.pinned = self._pinned_span()


def _limit(cap: int | None, free: int) -> int:
    return int(_SHARE_OF_FREE * free) if cap is None else min(cap, free)

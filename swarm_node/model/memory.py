"""How much memory a span needs. Plain arithmetic on the run's numbers: no model is built."""

import math
from dataclasses import dataclass

from swarm_node.config.run import Run
from swarm_node.config.schema import Precision
from swarm_node.model.layout import is_block_matrix
from swarm_node.settings import Parallel

PIECE = 1 << 22  # elements that move between RAM and a device at once

# A snapshot and a residual in fp32, and the residual of a slice, which is at most half the stage. Commits are on disk.
_HOST_BYTES_AN_ELEMENT = 4 + 4 + 2
# While a slice is averaged: its next residual, and everyone's encoded parts.
_AVERAGING_BYTES_AN_ELEMENT = 2 + 1
# Log-probabilities, their gradient and the logits' gradient, all fp32 and alive together.
_BYTES_A_LOGIT = 12
_LOGITS_A_CHUNK = 1 << 24
# Room for cuBLAS, and for what the caching allocator cannot reuse.
_CUDA_WORKSPACE = 64 << 20
_CUDA_SLACK = 1.05


def loss_chunk_tokens(vocab_size: int) -> int:
    """Tokens whose logits a recomputing stage holds at once. Every chunk pays for a whole gradient of the head."""
    return max(256, _LOGITS_A_CHUNK // vocab_size)


def activation_key(device_type: str, precision: Precision) -> str:
    return f"{device_type}/{'fp32' if precision == 'fp32' else 'half'}"


@dataclass(frozen=True)
class MemoryPlan:
    """Peak bytes beyond what the idle process holds, on each device and on the host. On a CPU they are one memory."""

    device: int
    host: int


@dataclass(frozen=True)
class _StageNeeds:
    trained: int
    held: int  # of those, on one device
    weights: int  # with gradients and the frozen base
    optimizer: int
    largest_tensor: int
    blocks: int
    kept: int
    kept_by_a_block: int


class MemoryPlanner:
    def __init__(
        self, run: Run, device_type: str, precision: Precision, devices: int = 1, parallel: Parallel = "data"
    ) -> None:
        self._run = run
        self._cuda = device_type == "cuda"
        self._half = precision != "fp32"
        self._devices = devices
        self._stages = []
        rows = run.config.training.microbatch_size
        self._row_share = math.ceil(rows / devices) / rows if parallel == "data" else 1
        for stage in run.model.stages:
            sizes = [math.prod(shape) for _, shape in stage.layout]
            anatomy = run.model.anatomy
            matrices = sum(math.prod(shape) for name, shape in stage.layout if is_block_matrix(anatomy, name, shape))
            others = sum(sizes) - matrices
            if parallel == "tensor":
                matrices //= devices
            held = matrices + others
            weights = 8 * held + (2 if self._half else 4) * stage.frozen
            optimizer = 8 * others + (4 if run.config.training.optimizer == "muon" else 8) * matrices
            if parallel == "data":  # whole tensors are shared out, so the largest may outweigh an even share
                optimizer = min(optimizer, max(optimizer // devices, 8 * max(sizes, default=0)))
            kept = stage.activations.get(activation_key(device_type, precision), (0, 0))
            blocks = stage.blocks[1] - stage.blocks[0]
            largest, ours = max(sizes, default=0), (int(size * self._row_share) for size in kept)
            self._stages.append(_StageNeeds(sum(sizes), held, weights, optimizer, largest, blocks, *ours))

    def plan(self, lo: int, hi: int, in_flight: int, recompute: bool) -> MemoryPlan:
        """For stages `lo:hi`, with `in_flight` microbatches between their forward and their backward."""
        stages = self._stages[lo:hi]
        ends_model = hi == len(self._stages)
        trained = sum(stage.trained for stage in stages)
        hidden = 4 * self._run.config.microbatch_tokens * self._run.model.width

        device = sum(stage.weights + stage.optimizer for stage in stages)
        if not ends_model:
            device += 8 * sum(stage.held for stage in stages)  # the two versions that microbatches in flight may hold

        block = max(stage.kept_by_a_block for stage in stages)
        if self._run.model.reversible and not ends_model:
            device += block + 6 * hidden  # one block is undone at a time, and nothing waits on the device
        else:
            kept = sum(stage.blocks * hidden if recompute else stage.kept for stage in stages)
            # A span that ends the model runs each backward straight after its forward; the others only queue.
            device += kept * (1 if ends_model else in_flight) + 2 * hidden * in_flight

        # A gradient exists by itself before it is added to the sum; under autocast, in both types.
        gradient = (6 if self._half else 4) * max(stage.largest_tensor for stage in stages)
        passing = gradient + block // 4 + (block if recompute else 0)
        device += max(passing, self._loss_bytes(recompute)) if ends_model else passing

        if self._cuda:
            device = int(device * _CUDA_SLACK) + _CUDA_WORKSPACE
        # After the averaging, the optimizers are copied to be saved, one stage at a time.
        briefly = max(_AVERAGING_BYTES_AN_ELEMENT * trained, *(stage.optimizer for stage in stages))
        if self._devices > 1:  # each device's process takes a whole stage through the host, to load it or to change it
            briefly = self._devices * max(briefly, *(8 * stage.trained for stage in stages))
        return MemoryPlan(device=device, host=_HOST_BYTES_AN_ELEMENT * trained + briefly)

    def _loss_bytes(self, recompute: bool) -> int:
        model, tokens = self._run.model, int(self._run.config.microbatch_tokens * self._row_share)
        chunk = min(tokens, loss_chunk_tokens(model.vocab_size)) if recompute else tokens
        logits = chunk * model.vocab_size
        head = 0 if self._run.config.model.lora else model.vocab_size * model.width
        cast = 2 * head if self._half else 0
        partial_sum = 4 * head if chunk < tokens else 0
        norm = 3 * 4 * chunk * model.width
        return max(_BYTES_A_LOGIT * logits, 4 * logits + 4 * head) + cast + partial_sum + norm

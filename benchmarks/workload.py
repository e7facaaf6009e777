"""The model and batch that every side of the throughput benchmark trains."""

from dataclasses import dataclass
from typing import Any

from swarm_node.config.schema import Precision

VOCABULARY = 257  # bytes and the end token
LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Workload:
    width: int
    mlp: int
    blocks: int
    heads: int
    sequence_length: int
    microbatch_size: int
    microbatches_per_step: int = 8
    device: str = "cpu"
    precision: Precision = "fp32"

    @property
    def microbatch_tokens(self) -> int:
        return self.microbatch_size * self.sequence_length

    @property
    def step_tokens(self) -> int:
        return self.microbatch_tokens * self.microbatches_per_step

    @property
    def flops_per_token(self) -> int:
        """Forward and backward: 6 for each weight in a matrix product, and causal attention."""
        weights = self.blocks * (4 * self.width**2 + 3 * self.width * self.mlp) + self.width * VOCABULARY
        return 6 * weights + 6 * self.blocks * self.width * self.sequence_length

    def model_config(self) -> dict[str, Any]:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.blocks,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.sequence_length,
        }


MODELS = {
    # For checking the benchmark itself: overheads dominate at this size.
    "tiny": Workload(width=128, mlp=352, blocks=4, heads=4, sequence_length=64, microbatch_size=4),
    "26m": Workload(width=512, mlp=1408, blocks=8, heads=8, sequence_length=256, microbatch_size=2),
    "340m": Workload(width=1536, mlp=4096, blocks=12, heads=12, sequence_length=1024, microbatch_size=8),
}

"""transformers' Llama and its training step, for the sides that are not swarm-node."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.workload import LEARNING_RATE, VOCABULARY, Workload


class Stage(nn.Module):
    """Part `index` of `count` equal parts: tokens or hidden states in, hidden states or logits out."""

    def __init__(self, workload: Workload, index: int = 0, count: int = 1) -> None:
        super().__init__()
        torch.manual_seed(0)
        config = LlamaConfig(**workload.model_config(), vocab_size=VOCABULARY, attn_implementation="sdpa")
        whole, share = LlamaForCausalLM(config), workload.blocks // count
        self.embed = whole.model.embed_tokens if index == 0 else nn.Identity()
        self.blocks = whole.model.layers[index * share : (index + 1) * share]
        self.head = nn.Sequential(whole.model.norm, whole.lm_head) if index == count - 1 else nn.Identity()
        self.rotary = whole.model.rotary_emb
        self.half_type = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(workload.precision)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, self.half_type, enabled=self.half_type is not None):
            hidden = self.embed(inputs).float()
            positions = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
            for block in self.blocks:
                hidden = block(hidden, position_embeddings=positions)  # with no mask, attention is causal
            return self.head(hidden)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def batch(workload: Workload, sequences: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Inputs and labels of random letters, like the text that the swarm is given."""
    rows = torch.randint(ord("a"), ord("z") + 1, (sequences, workload.sequence_length + 1), device=device)
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def optimizer_step(module: nn.Module) -> Callable[[], None]:
    """Clipping and fused AdamW: the work of a peer's inner step."""
    optimizer = torch.optim.AdamW(module.parameters(), lr=LEARNING_RATE, fused=True)

    def step() -> None:
        nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def clock(device: str) -> float:
    """The time once the device has finished what is queued."""
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter()

"""The learning rate: a pure function of the config and the swarm's tokens, so every peer has the same one."""

import math

from swarm_node.config.schema import TrainingConfig


def learning_rate(config: TrainingConfig, tokens: int) -> float:
    """A linear warm-up to `lr`, and then the schedule's way down to `final_lr_fraction` of it."""
    done, warmup = min(1, tokens / config.total_tokens), config.warmup_fraction
    if done < warmup or warmup == 1:
        return config.lr * done / warmup
    start = max(warmup, 1 - config.decay_fraction) if config.schedule == "wsd" else warmup
    fallen = (done - start) / (1 - start) if done > start else 0.0
    if config.schedule == "cosine":
        fallen = (1 - math.cos(math.pi * fallen)) / 2
    return config.lr * (1 - (1 - config.final_lr_fraction) * fallen)

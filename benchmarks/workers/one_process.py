"""The loss benchmark's baseline: a run's model, rows and schedule, trained in one process with no swarm."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from swarm_node.config.load import load_config
from swarm_node.config.run import Run, Shard
from swarm_node.config.schema import RunConfig
from swarm_node.data.prepare import prepare_data
from swarm_node.data.shards import open_shard, read_rows
from swarm_node.data.tokenizer import load_tokenizer
from swarm_node.model.describe import describe_model
from swarm_node.model.device import choose_device, choose_precision
from swarm_node.model.load import load_stage
from swarm_node.model.stage import Stage
from swarm_node.replica.optimizer import InnerOptimizer, learning_rate

VALIDATION_BATCH = 64


def prepare(config: RunConfig, folder: Path) -> Run:
    """The run that a seed would make of `config`, with its shards in `folder`."""
    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, folder)
    return Run(config=config, data=data, model=describe_model(config, len(tokenizer), tokenizer.eos_token_id, folder))


def all_rows(run: Run, shards: list[Shard], folder: Path) -> np.ndarray:
    return np.concatenate([open_shard(folder / shard.blob.digest, run) for shard in shards]).astype(np.int64)


def train(model: Stage, config: RunConfig, rows: np.ndarray, replicas: int) -> list[tuple[int, float]]:
    """Steps on the joint batch of `replicas`. Returns (tokens, training loss) for each step."""
    training, length = config.training, config.data.sequence_length
    size = replicas * training.microbatches_per_step * training.microbatch_size
    gradients = [torch.zeros_like(weight) for weight in model.trainable]
    for weight, gradient in zip(model.trainable, gradients, strict=True):
        weight.grad = gradient
    # A peer's own optimizer, so that only the swarm differs.
    optimizer = InnerOptimizer(training, [weight.data for weight in model.trainable], gradients, model.block_matrices)
    curve = []
    for position in range(0, math.ceil(training.total_tokens / length), size):
        batch = torch.from_numpy(read_rows(rows, config.seed, 0, position, size)).to(model.device)
        loss = model(batch[:, :-1], batch[:, 1:])
        loss.backward()
        if training.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.trainable, training.clip_norm)
        tokens = (position + size) * length
        optimizer.step(learning_rate(training, tokens))
        for gradient in gradients:
            gradient.zero_()
        curve.append((tokens, loss.item()))
    return curve


@torch.no_grad()
def validation_loss(loss_of: Callable[[Tensor, Tensor], Tensor], rows: np.ndarray, device: torch.device) -> float:
    """Nats a token over every row, given a function from inputs and targets to their mean loss."""
    batches = torch.from_numpy(rows).to(device).split(VALIDATION_BATCH)
    return sum(loss_of(batch[:, :-1], batch[:, 1:]).item() * len(batch) for batch in batches) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--dir", type=Path, required=True)
    parser.add_argument("--replicas", type=int, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()

    # Any split starts from the same weights, so one stage is the swarm's model.
    config = load_config(arguments.config, [*arguments.set, "model.stages=1"])
    run, device = prepare(config, arguments.dir), choose_device(arguments.device)
    model = load_stage(run, 0, device, choose_precision(config.training.precision, device), {}, initial=True)
    curve = train(model, config, all_rows(run, run.data.train, arguments.dir), arguments.replicas)
    model.train(False)
    loss = validation_loss(model, all_rows(run, run.data.validation, arguments.dir), device)
    (arguments.dir / "summary.json").write_text(json.dumps({"tokens": curve[-1][0], "val_loss": loss, "curve": curve}))


if __name__ == "__main__":
    main()

"""Train the demo model on two local peers, and follow its rounds."""

import sys
from pathlib import Path

import swarm_node

FOLDER = Path("runs/example")


def report(status: swarm_node.Status) -> None:
    loss = "not known yet" if status.loss is None else f"{status.loss:.3f}"
    print(f"Round {status.round}: {status.tokens:,} of {status.total_tokens:,} tokens, loss {loss}")


def thank(status: swarm_node.Status) -> None:
    for contributor in status.contributors:
        print(f"{contributor.name!r} trained on {contributor.tokens:,} tokens")


try:
    summary = swarm_node.local(
        dir=FOLDER, peers=2, overrides={"training.total_tokens": 150_000}, on_round=report, on_finish=thank
    )
except swarm_node.UserError as error:
    sys.exit(f"error: {error}")

print(f"Validation loss: {summary['val_loss']}. The model is in {FOLDER / 'model'}.")

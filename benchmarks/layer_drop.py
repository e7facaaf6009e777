"""What layer drop costs in loss, with and without a gap to bridge: `python -m benchmarks.layer_drop`.

Four peers host a block each. In a gap, the second is killed for a fifth of the tokens, from 40% on.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from tests.runs.whole_runs import MEDIUM, final_loss
from tests.swarm import Swarm

TOKENS = 300_000
VARIANTS = {"off": (0.0, False), "0.1": (0.1, False), "0.1, with a gap": (0.1, True)}


def train(seed: int, chance: float, gap: bool) -> float:
    settings = MEDIUM | {"seed": seed, "training.layer_drop": chance, "training.total_tokens": TOKENS}
    settings["model.config"] = str(MEDIUM["model.config"]).replace("num_hidden_layers: 2", "num_hidden_layers: 4")
    settings |= {"model.stages": 4, "training.optimizer": "muon", "training.microbatches_per_step": 2}
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, Swarm(Path(folder)) as swarm:
        swarm.seed(settings)
        peers = [swarm.peer(f"{stage}:{stage + 1}") for stage in range(4)]
        if gap:
            swarm.status(lambda status: status["tokens"] > 0.4 * TOKENS, seconds=900)
            peers[1].kill()
            swarm.status(lambda status: status["tokens"] > 0.6 * TOKENS, seconds=900)
            peers[1].start()
        swarm.status(lambda status: status["state"] == "finished", seconds=900)
        return final_loss(swarm)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layer_drop", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=report.RESULTS / "layer_drop.json")
    arguments = parser.parse_args()
    losses: dict[str, list[float]] = {name: [] for name in VARIANTS}
    for seed in arguments.seeds:
        for name, variant in VARIANTS.items():
            losses[name].append(train(seed, *variant))
            report.progress(f"seed {seed}, {name}: {losses[name][-1]:.4f}")
    rows, lines = [], []
    for name, own in losses.items():
        excess = report.summarise([loss / plain - 1 for loss, plain in zip(own, losses["off"], strict=True)])
        rows.append({"layer_drop": name, "val_loss": report.summarise(own), "excess": excess})
        lines.append([name, report.cell(report.summarise(own), ".3f"), report.cell(excess, "+.1%") * (name != "off")])
    notes = ["Nats a token. Medians over seeds, with the range in brackets; differences are seed by seed."]
    results = report.provenance("benchmarks.layer_drop", "cpu") | {"notes": notes, "rows": rows}
    print(report.write(arguments.out, results, report.table(["layer drop", "validation loss", "difference"], lines)))
    return 0


if __name__ == "__main__":
    sys.exit(main())

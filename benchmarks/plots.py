"""Draws the benchmarks' JSON for the docs: `python -m benchmarks.plots`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import RESULTS
from benchmarks.scenarios import HIVEMIND, HOME_ROUND_TRIP_MS, PIPELINING, SHARE, SWARM

Rows = list[dict[str, Any]]

CURVES = ["adamw", "muon", "swarm", "longer-uint4"]


def draw_loss(axes: Axes, rows: Rows) -> None:
    """The training loss of each variant's first seed, and its median validation loss in the legend."""
    late: list[float] = []
    for row in rows:
        tokens, loss = zip(*row["runs"][0]["curve"], strict=True)
        label = f"{row['label']} (validation {row['values']['val_loss']['median']:.3f})"
        axes.plot([count / 1e6 for count in tokens], loss, "-" if row["peers"] else "--", label=label)
        late += loss[len(loss) // 10 :]
    axes.set(xlabel="million tokens", ylabel="training loss, nats a token", title="Loss against tokens")
    axes.set_ylim(min(late) - 0.05, max(late) + 0.05)  # the first steep fall would flatten the differences


def draw_throughput(axes: Axes, rows: Rows) -> None:
    axes.axhline(1, color="grey", linestyle="--", label="plain PyTorch, no network")
    for side in (SWARM, PIPELINING, HIVEMIND):
        own = sorted((row for row in rows if row["side"] == side), key=lambda row: row["mbit"])
        if own:
            speeds, shares = [row["mbit"] for row in own], [row["values"][SHARE] for row in own]
            spread = [[s["median"] - s["min"] for s in shares], [s["max"] - s["median"] for s in shares]]
            axes.errorbar(speeds, [s["median"] for s in shares], spread, marker="o", capsize=3, label=side)
    speeds = sorted({row["mbit"] for row in rows})
    axes.set(xscale="log", xlabel="Mbit/s each way", ylabel="tokens/s, as a share of plain PyTorch", ylim=(0, None))
    axes.set_title(f"Two stages, {HOME_ROUND_TRIP_MS} ms round trip")
    axes.set_xticks(speeds, [f"{speed:g}" for speed in speeds])
    axes.minorticks_off()


def read_rows(path: Path, key: str, wanted: list[str]) -> Rows:
    rows = json.loads(path.read_text())["rows"] if path.exists() else []
    return [row for row in rows if row[key] in wanted]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plots", description=__doc__)
    parser.add_argument("--loss", type=Path, default=RESULTS / "loss.json")
    parser.add_argument("--throughput", type=Path, default=RESULTS / "throughput.json")
    parser.add_argument("--curves", nargs="+", default=CURVES, metavar="NAME", help="the loss variants to draw")
    parser.add_argument("--out", type=Path, default=Path("docs/img"))
    arguments = parser.parse_args()

    drawn = 0
    for name, draw, source, key, wanted in (
        ("loss", draw_loss, arguments.loss, "name", arguments.curves),
        ("throughput", draw_throughput, arguments.throughput, "scenario", ["home", "sweep"]),
    ):
        if not (rows := read_rows(source, key, wanted)):
            print(f"Nothing to draw in {source}. Run `python -m benchmarks.{name}` first.", file=sys.stderr)
            continue
        figure = Figure(figsize=(7.5, 4.2), layout="constrained")
        axes = figure.subplots()
        draw(axes, rows)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
        arguments.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(arguments.out / f"{name}.png", dpi=120)
        print(arguments.out / f"{name}.png")
        drawn += 1
    return 0 if drawn else 1


if __name__ == "__main__":
    sys.exit(main())

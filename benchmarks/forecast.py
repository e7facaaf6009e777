"""`check`'s forecast beside real peers on loopback, whose uploads are capped so that the link is the limit."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks import report
from swarm_node.node.joining import stored_charter
from swarm_node.store.folder import Folder
from swarm_node.tools.fleet import Fleet
from swarm_node.tools.forecast import Host, forecast
from tests.swarm import Swarm

UPLINK = 100_000  # bytes a second
ROUNDS = 3
SETTINGS = {
    "model.config": "{hidden_size: 128, intermediate_size: 352, num_hidden_layers: 3, num_attention_heads: 4}",
    "model.stages": 3,
    "data.sequence_length": 64,
    "training.microbatch_size": 6,
    "diloco.tokens_per_round": 7680,
    "diloco.min_steps": 0,
}
SPANS = {"a chain of 3": [(0, 1), (1, 2), (2, 3)], "2 chains of 2": [(0, 2), (2, 3)] * 2}


def measure(spans: list[tuple[int, int]]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, Swarm(Path(folder)) as swarm:
        seed = swarm.seed(SETTINGS | {"training.min_peers": len(spans)})
        for lo, hi in spans:
            swarm.peer(f"{lo}:{hi}", "--upload", f"{UPLINK}B")
        marks = []
        for round_ in (2, 2 + ROUNDS):  # the first rounds hold the first downloads
            status = swarm.status(lambda status, round_=round_: status["round"] >= round_, "round", seconds=240)
            marks.append((time.monotonic(), status["tokens"]))
        charter = stored_charter(Folder(seed.folder))
    assert charter
    outlook = forecast(charter.run, Fleet(uplink=UPLINK, round_trip=0), [Host(*span, 16) for span in spans])
    (start, before), (end, after) = marks
    return {"forecast": outlook.tokens_per_second, "measured": (after - before) / (end - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.RESULTS / "forecast.json")
    arguments = parser.parse_args()
    rates = {name: measure(spans) for name, spans in SPANS.items()}
    rows = [
        [name, f"{rate['forecast']:.0f}", f"{rate['measured']:.0f}", f"{rate['measured'] / rate['forecast']:.2f}"]
        for name, rate in rates.items()
    ]
    notes = [f"A Llama of 3 blocks of width 128, {UPLINK // 1000} kB/s up, over {ROUNDS} rounds. One run each."]
    results = report.provenance("benchmarks.forecast", "cpu") | {"rates": rates, "notes": notes}
    print(report.write(arguments.out, results, report.table(["peers", "forecast", "tokens/s", "ratio"], rows)))


if __name__ == "__main__":
    main()

"""Results as JSON and Markdown, with the command and the hardware that gave them."""

import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.processes import ROOT

RESULTS = Path("benchmarks/results")
RESUMED = "Rows that this command does not name are kept from earlier ones."


def _processor() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return names[0].partition(":")[2].strip() if names else platform.machine()


def _revision() -> str | None:
    try:
        return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def provenance(module: str, device: str) -> dict[str, Any]:
    # Results are published, and where a file lay on this machine is no part of them.
    arguments = [Path(argument).name if argument.startswith(("/", "../")) else argument for argument in sys.argv[1:]]
    return {
        "command": shlex.join(["python", "-m", module, *arguments]),
        "revision": _revision(),
        "hardware": {
            "cpu": _processor(),
            "cores": len(os.sched_getaffinity(0)),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "gpu": None if device == "cpu" else torch.cuda.get_device_name(device),
        },
        "versions": {"python": platform.python_version()}
        | {p: version(p) for p in ("torch", "transformers", "hivemind")},
    }


def summarise(samples: Sequence[float]) -> dict[str, Any]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples), "samples": list(samples)}


def cell(summary: dict[str, Any] | None, style: str) -> str:
    """The median, and the range if there is more than one sample."""
    if summary is None:
        return ""
    median, low, high = (format(summary[key], style) for key in ("median", "min", "max"))
    return median if low == high else f"{median} ({low} to {high})"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table without its empty columns."""
    kept = [index for index in range(len(header)) if not rows or any(row[index] for row in rows)]
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line[index] for index in kept) + " |" for line in lines)


def write(out: Path, results: dict[str, Any], body: str) -> str:
    """Write `out` and a Markdown file beside it, and return the Markdown."""
    hardware = results["hardware"]
    machine = f"{hardware['cores']} cores of {hardware['cpu']}, {hardware['memory_gib']} GiB"
    machine += f", {hardware['gpu']}" if hardware["gpu"] else ""
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    notes = "".join(f"- {note}\n" for note in results["notes"])
    markdown = f"`{results['command']}` on {machine}; {versions}.\n\n{body}\n\n{notes}".rstrip() + "\n"
    out.parent.mkdir(parents=True, exist_ok=True)
    out.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    out.with_suffix(".md").write_text(markdown)
    return markdown


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)

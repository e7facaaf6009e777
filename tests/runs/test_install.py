"""Installed outside the checkout, and started by hand."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.swarm import LOOPBACK

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_bootstrap_and_four_peers_started_at_once_train_and_exit(swarm, tmp_path, source):
    pip, site, target = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site", f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, target], check=True)
        [target] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, target], check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import swarm_node; print(swarm_node.__file__)"]
    assert subprocess.check_output(where, env=environment, cwd=tmp_path, text=True).startswith(str(site))

    def start(name, *command):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        flags = ["--dir", "state", "--listen", LOOPBACK]
        return subprocess.Popen([*command, *flags], cwd=folder, env=environment)

    (organiser := tmp_path / "organiser").mkdir()
    (organiser / "corpus.txt").write_text("To be, or not to be, that is the question.\n" * 3000)
    (organiser / "run.yaml").write_text("data: {files: [corpus.txt]}\ntraining: {total_tokens: 100_000, min_peers: 4}")
    processes = [start("organiser", sys.executable, "-m", "bootstrap", "run.yaml")]
    try:
        swarm.until((organiser / "state/join.txt").exists, "join.txt")
        address = (organiser / "state/join.txt").read_text().strip()
        (organiser / "corpus.txt").unlink()
        (organiser / "run.yaml").unlink()
        for index in range(4):
            processes.append(start(f"peer-{index}", site / "bin/swarm-node", "--join", address, "--max-blocks", "2"))
        assert [peer.wait(600) for peer in processes[1:]] == [0, 0, 0, 0]
        assert processes[0].poll() is None
    finally:
        for process in processes:
            process.terminate()
            process.wait(20)

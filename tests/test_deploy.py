"""The files in deploy/, through their own tools' parsers, and their commands against a real seed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.swarm import LOOPBACK

UNIT, TASK = (Path(__file__).parents[1] / "deploy" / name for name in ("swarm-node.service", "skypilot.yaml"))
PARSE = """
import sys, yaml, sky
config = yaml.safe_load(open(sys.argv[1]))
config["envs"]["ADDR"] = sys.argv[2] or None
for option in sky.Task.from_yaml_config(config).resources:
    print(*option.accelerators, option.use_spot, option.job_recovery["max_restarts_on_errors"])
"""


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze: apt-get install systemd")
def test_systemd_finds_no_fault_in_the_unit():
    result = subprocess.run(["systemd-analyze", "verify", UNIT], capture_output=True, text=True)
    assert result.returncode == 0 and UNIT.name not in result.stderr, result.stderr  # a bad key is only a warning


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("SKYPILOT_PYTHON"), reason="SKYPILOT_PYTHON names no Python with SkyPilot")
def test_skypilot_parses_the_task_and_asks_for_the_address(tmp_path):
    def parse(address):
        command = ["unshare", "--net", os.environ["SKYPILOT_PYTHON"], "-c", PARSE, TASK, address]
        environment = {"PATH": os.environ["PATH"], "HOME": tmp_path, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=TASK.parents[1])

    parsed, refused = parse("/ip4/127.0.0.1/tcp/1/p2p/Qm"), parse("")
    assert sorted(parsed.stdout.splitlines()) == ["A10G True 10", "L4 True 10", "T4 True 10"], parsed.stderr
    assert refused.returncode and "ADDR" in refused.stderr


def unit_command():
    return "exec " + re.search("^ExecStart=(.*)", UNIT.read_text(), re.MULTILINE)[1]


def task_command():
    return yaml.safe_load(TASK.read_text())["run"].replace("/ip4/0.0.0.0/tcp/31337", LOOPBACK)


@pytest.mark.slow
@pytest.mark.parametrize("command", [unit_command, task_command])
def test_the_command_joins_a_run_and_leaves_on_sigterm(swarm, tmp_path, command):
    (programs := tmp_path / "swarm-venv/bin").mkdir(parents=True)
    (programs / "swarm-node").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m swarm_node "$@"\n')
    (programs / "swarm-node").chmod(0o755)
    swarm.seed()
    environment = os.environ | {
        "HOME": str(tmp_path),
        "PATH": f"{programs}:{os.environ['PATH']}",
        "ADDR": swarm.status()["join"],
        "FLAGS": f"--name alice --device cpu --listen {LOOPBACK}",
        "SWARM_NODE_DIR": str(tmp_path / "state"),
        "SWARM_NODE_INVITE": "",
    }
    peer = subprocess.Popen(["bash", "-c", command()], env=environment)
    try:
        status = swarm.status(lambda status: status["contributors"], "accepted tokens", seconds=200)
        assert [one["name"] for one in status["contributors"]] == ["alice"]
    finally:
        peer.terminate()
    assert peer.wait(60) == 0

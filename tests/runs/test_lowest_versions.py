"""The lowest version of each dependency that pyproject.toml allows. It downloads PyTorch's CUDA build: several GB."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
# Others may be held above their bounds by a package that needs them too.
EXACTLY_AT_THE_BOUND = ("bitsandbytes", "peft", "torch", "transformers", "typer")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def output(*command, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    return done.stdout


def test_they_train_fine_tune_and_load_the_adapter(tmp_path):
    source, venv, uv = tmp_path / "source", tmp_path / "venv", [sys.executable, "-m", "uv", "--quiet"]
    for package in ("swarm_node", "bootstrap"):  # a build in the checkout would leave files there
        shutil.copytree(ROOT / package, source / package)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    output(*uv, "venv", venv, "--python", sys.executable)
    install = [*uv, "pip", "install", "--python", venv]
    output(*install, "--resolution=lowest-direct", "-r", source / "pyproject.toml", "--extra=data", "--extra=nf4")
    output(*install, "--no-deps", source)

    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    wanted = map(Requirement, project["dependencies"] + project["optional-dependencies"]["nf4"])
    bounds = {need.name: Version(rule.version) for need in wanted for rule in need.specifier if rule.operator == ">="}
    listed = json.loads(output(*uv[:-1], "pip", "list", "--python", venv, "--format=json"))
    installed = {package["name"]: Version(package["version"]) for package in listed}
    assert [installed[name] for name in EXACTLY_AT_THE_BOUND] == [bounds[name] for name in EXACTLY_AT_THE_BOUND]

    def swarm_node(*arguments):
        return output(venv / "bin/swarm-node", *arguments, cwd=tmp_path)

    def train(folder, *settings):
        settings = [f"--set={setting}" for setting in ("training.total_tokens=76_800", *settings)]
        swarm_node("local", "--peers=2", "--device=cpu", f"--dir={folder}", *settings)
        return json.loads((tmp_path / folder / "summary.json").read_text())["val_loss"]

    assert "--fleet" in swarm_node("check", "--help")
    assert json.loads(swarm_node("check", "--json"))["covers"]
    assert (pretrained := train("first")) < 3.2  # from 5.5
    assert train("second", "model.pretrained=first/model", "model.lora.base=nf4") < pretrained
    swarm_node("export", "--dir=second", "--out=adapter")
    assert (tmp_path / "adapter/adapter_config.json").exists()
    assert swarm_node("generate", "adapter", "--prompt=The ", "--device=cpu").startswith("The ")

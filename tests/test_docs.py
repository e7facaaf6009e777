"""docs/reference.md is the public surface, so it has to name all of it."""

import re
from pathlib import Path
from typing import get_args

import pytest
import typer.main
import yaml
from pydantic import BaseModel

from swarm_node.cli import main as cli
from swarm_node.config.schema import RunConfig
from swarm_node.node.status import Status
from swarm_node.tools.local import Summary

REFERENCE = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")


def section(title):
    return REFERENCE.split(f"\n## {title}\n")[1].split("\n## ")[0]


def table(title):
    """Each row's other cells, by its first."""
    rows = [line.strip("| ").split(" | ") for line in section(title).splitlines() if line.startswith("| `")]
    return {first.strip("`"): rest for first, *rest in rows}


def fields(model, prefix=""):
    for name, field in model.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from fields(kind, f"{prefix}{name}.")


@pytest.fixture
def commands(monkeypatch):
    """Each command's visible options, from the app that the entry point builds."""
    app = cli._app()
    monkeypatch.setattr(cli, "_app", lambda: app)
    monkeypatch.setattr(cli, "guarded", lambda command: None)
    cli.main()
    root = typer.main.get_command(app)
    named = {"swarm-node": root} | {f"swarm-node {name}": command for name, command in root.commands.items()}
    return {
        name: [option for option in command.params if option.param_type_name == "option" and not option.hidden]
        for name, command in named.items()
        if not command.hidden
    }


def test_every_command_is_listed_with_its_flags(commands):
    listed = {
        re.sub(r" \[?[A-Z]+\]?$", "", usage): set(re.findall(r"--[a-z-]+", flags))
        for usage, (_, flags) in table("Commands").items()
    }
    assert listed == {name: {flag for option in options for flag in option.opts} for name, options in commands.items()}


def test_every_flag_and_its_variable_is_explained(commands):
    options = [option for options in commands.values() for option in options]
    assert {usage.split()[0] for usage in table("Flags")} == {flag for option in options for flag in option.opts}
    assert {option.envvar for option in options if option.envvar} <= table("Environment").keys()


def test_every_config_key_is_listed_with_its_default():
    defaults = {key: field.default for key, field in fields(RunConfig) if not isinstance(field.default, BaseModel)}
    assert {key: yaml.safe_load(default.strip("`")) for key, (default, _) in table("Config").items()} == defaults


def test_every_field_of_the_status_and_the_summary_is_named():
    rows = [set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", row)))) for row in section("Status").splitlines()]
    assert not [key for key, _ in fields(Status) if not any(set(key.split(".")) <= row for row in rows)]
    assert not [key for key in Summary.__annotations__ if f"`{key}`" not in section("Summary")]

"""Text from peers stays text on a terminal."""

import io
import re
import sys

import pytest
from rich.console import Console
from rich.live import Live

from swarm_node.cli.display import Progress, block_map, headline, progress
from tests.dashboard.samples import peer, status

HOSTILE = "[red]x[/nope]:smile:\x1b]0;owned\x07\x1b[2J\x9b1m\r\n\u202e"
SHOWN = r"[red]x[/nope]:smile:\x1b]0;owned\x07\x1b[2J\x9b1m\r\n\u202e"


@pytest.fixture
def fields():
    peers = [peer(HOSTILE, device=HOSTILE, idle=HOSTILE)]
    return status(peers, name=HOSTILE, state="waiting", reason=HOSTILE, warnings=[HOSTILE]).model_dump()


def check(output, times):
    assert output.count(SHOWN) == times
    assert all(line.isprintable() for line in output.split("\n"))


def test_block_map(fields):
    console = Console(file=io.StringIO(), width=1000)
    console.print(block_map(fields))
    check(console.file.getvalue(), 7)


def test_progress_when_piped(fields, capsys):
    Progress(None).show(fields, fields["peers"][0]["peer"])
    check(capsys.readouterr().out, 2)


def test_progress_bar(fields):
    console = Console(file=io.StringIO(), width=1000)
    with Live(console=console, auto_refresh=False) as live:
        Progress(live).show(fields, fields["peers"][0]["peer"])
    check(console.file.getvalue(), 2)


REASON = "the state of blocks 12:13 is missing; start a seed or a peer whose folder holds it"


def test_nothing_is_cut_off_the_block_map_on_80_columns():
    card = "NVIDIA GeForce RTX 4060 Ti"
    peers = [peer("ada", idle=REASON, device=card, flagged_rounds=2), peer("grace", (9, 14), idle=REASON)]
    console = Console(file=io.StringIO(), width=80)
    console.print(block_map(status(peers, depth=14).model_dump()))
    words = " ".join(console.file.getvalue().split())
    assert f"Flagged in 2 recent rounds: ada Idle ({REASON}): ada, grace" in words
    assert "…" not in words


def test_a_peers_own_idle_reason_is_whole_on_80_columns(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    with progress() as bar:
        bar.show(status([peer("ada", idle=REASON)], state="waiting", reason=REASON).model_dump(), peer("ada").peer)
    shown = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", capsys.readouterr().out)
    assert f"waiting: {REASON}" in " ".join(shown.split()) and f"idle: {REASON}" in " ".join(shown.split())


def test_a_stopped_run_is_not_called_finished():
    ends = [headline(status(state="finished", tokens=tokens, total_tokens=100).model_dump()) for tokens in (73, 100)]
    assert [line.split()[-1] for line in ends] == ["stopped", "finished"]

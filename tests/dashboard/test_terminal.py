"""Text from peers stays text on a terminal."""

import io

import pytest
from rich.console import Console
from rich.live import Live

from swarm_node.cli.display import Progress, block_map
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
    check(console.file.getvalue(), 6)


def test_progress_when_piped(fields, capsys):
    Progress(None).show(fields, fields["peers"][0]["peer"])
    check(capsys.readouterr().out, 2)


def test_progress_bar(fields):
    console = Console(file=io.StringIO(), width=1000)
    with Live(console=console, auto_refresh=False) as live:
        Progress(live).show(fields, fields["peers"][0]["peer"])
    check(console.file.getvalue(), 2)

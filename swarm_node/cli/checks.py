"""The commands that say whether a config, or this machine, will work."""

from swarm_node.cli import options
from swarm_node.cli.process import run_async
from swarm_node.errors import UserError
from swarm_node.text import printable


def check(config: options.Config = None, overrides: options.Set = None) -> None:
    """Show a config's stages, memory and traffic, with nothing allocated."""
    from rich.console import Console

    from swarm_node.config.load import load_config

    loaded = load_config(config, overrides or [])
    from swarm_node.tools import check as tool

    Console().print(tool.render(tool.check(loaded)))


def doctor(
    join: options.MaybeJoin = None,
    folder: options.Dir = options.PEER_DIR,
    device: options.Device = None,
    invite: options.Invite = None,
) -> None:
    """Check that this machine can take part, and say what to do if not."""
    from swarm_node.tools.doctor import examine

    async def run() -> int:
        failures = 0
        async for finding in examine(join, folder.expanduser(), device, invite):
            failures += finding.level == "FAIL"
            print(f"{finding.level:<5}{finding.subject:<13}{printable(finding.text)}", flush=True)
        return failures

    if failures := run_async(run()):
        raise UserError(f"{failures} check{'s' * (failures > 1)} failed. Each line above says what to do.")

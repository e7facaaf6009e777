"""The entry points: `swarm-node` and `python -m bootstrap`."""

import typer

from swarm_node.cli import nodes, orders, tools
from swarm_node.cli.process import guarded


def _app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


def main() -> None:
    app = _app()
    app.callback(invoke_without_command=True)(nodes.peer)
    for command in (nodes.local, nodes.seed, nodes.health, tools.status, tools.export, tools.generate):
        app.command()(command)
    app.command("eval")(tools.evaluate)
    for command in (tools.check, tools.prepare, tools.doctor, orders.invite, orders.revoke, orders.ban, orders.unban):
        app.command()(command)
    for command in (orders.pause, orders.resume, orders.stop, orders.rollback):
        app.command()(command)
    guarded(lambda: app(prog_name="swarm-node"))


def bootstrap() -> None:
    app = _app()
    app.command()(nodes.seed)
    guarded(lambda: app(prog_name="python -m bootstrap"))

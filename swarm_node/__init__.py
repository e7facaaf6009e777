"""Train one language model on volunteers' GPUs. The names here are the whole API; every submodule is private."""

import importlib
from typing import TYPE_CHECKING

from swarm_node.errors import UserError

if TYPE_CHECKING:
    from swarm_node.api import Status, Summary, export, join, local, status

__all__ = ["Status", "Summary", "UserError", "export", "join", "local", "status"]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("swarm_node.api"), name)


def __dir__() -> list[str]:
    return __all__

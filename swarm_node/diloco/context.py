"""What the parts of a node's outer steps share."""

from dataclasses import dataclass

from swarm_node.net.rpc import Calls
from swarm_node.roster.board import Board
from swarm_node.store.commits import CommitStore
from swarm_node.transfer import Transfer

_SLOWEST_LINK_BYTES = 50_000


@dataclass(frozen=True)
class Context:
    board: Board
    calls: Calls
    store: CommitStore
    transfer: Transfer


def seconds_to_move(size: int) -> float:
    """A deadline of last resort. A dead or frozen peer is noticed much sooner, by its heartbeats."""
    return 30 + 2 * size / _SLOWEST_LINK_BYTES

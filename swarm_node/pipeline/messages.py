"""A microbatch on the wire: one nested call, whose reply is the loss and the gradient."""

from typing import Literal

from pydantic import Field

from swarm_node.net.rpc import Method
from swarm_node.net.wire import Count, Message, Seconds
from swarm_node.store.commit import Anchor

# Far above what training gives (the largest activations seen in real models are near 1e6), and far below overflow.
MAX_ACTIVATION = 1e10
MAX_GRADIENT = 1e7


class Microbatch(Message):
    """The payload is the encoded activations, then the labels."""

    stage: Count
    anchor: Anchor
    swarm_tokens: Count = 0
    train: bool = True


class Outcome(Message):
    """The payload is the encoded gradient. Only `done` has one; the other two blame nobody."""

    status: Literal["done", "busy", "no-route"]
    loss: float = Field(0, ge=0, le=1e6)
    held: Seconds = 0
    latency: Seconds = 0
    service: Seconds = 0


MICROBATCH = Method("microbatch", Microbatch, Outcome, "pipeline", rate=2000)

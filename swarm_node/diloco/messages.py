"""The three calls of an outer step, and of catching up with one."""

from pydantic import Field

from swarm_node.blobs import Blob, Digest
from swarm_node.net.rpc import Method
from swarm_node.net.wire import Count, Message, PeerId, Record

MAX_GROUP = 1024
MAX_HISTORY_BYTES = 16 << 20


class OfferRequest(Message):
    stage: Count
    parent: Digest


class Offer(Message):
    """A replica's encoded delta. It is made once for a parent, whoever leads and however often they try."""

    blob: Blob | None = None
    tokens: Count = 0
    positions: dict[Count, Count] = Field({}, max_length=1 << 14)


class Part(Record):
    blob: Blob
    tokens: int = Field(ge=1, lt=1 << 62)


class Plan(Message):
    """Asks for slice `index` out of `count` of the mean of these parts."""

    stage: Count
    parent: Digest
    parts: dict[PeerId, Part] = Field(min_length=1, max_length=MAX_GROUP)
    index: Count
    count: int = Field(ge=1, le=MAX_GROUP)


class Reduced(Message):
    """The slice, or the contributor whose part could not be had."""

    blob: Blob | None = None
    failed: PeerId | None = None
    flagged: list[PeerId] = Field([], max_length=MAX_GROUP)


class HistoryRequest(Message):
    stage: Count
    hash: Digest
    have: list[Digest] = Field([], max_length=16)


class History(Message):
    """The payload is commits, one a line, from the one asked for back to a child of one that the caller has."""

    whole: list[bool] = Field([], max_length=1024)


OFFER = Method("offer", OfferRequest, Offer, "averaging")
REDUCE = Method("reduce", Plan, Reduced, "averaging")
HISTORY = Method("history", HistoryRequest, History, "averaging")

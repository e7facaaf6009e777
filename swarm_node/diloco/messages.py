"""The calls of an outer step, of depositing a delta for a later one, and of catching up."""

from pydantic import Field

from swarm_node.blobs import Blob, Digest
from swarm_node.config.schema import DeltaCodec
from swarm_node.net.rpc import Method
from swarm_node.net.wire import Count, Message, PeerId, Record
from swarm_node.roster.heartbeat import MAX_DEPOSITORS
from swarm_node.store.deltas import Delta

MAX_GROUP = 1024
MAX_HISTORY_BYTES = 16 << 20
MAX_DELTAS = 4  # of one author and stage that wait to be merged; further work stays in its replica


class OfferRequest(Message):
    stage: Count
    parent: Digest = Field(description="The leader's commit.")
    merged: Count = Field(description="The serial of the callee's last delta in it.")
    closing: bool = Field(description="No round may follow, so seal everything.")


class Deltas(Message):
    deltas: list[Delta] = Field([], max_length=2 * MAX_DELTAS * (1 + MAX_DEPOSITORS))


class Part(Record):
    """One author's share of a mean: the sum of its deltas."""

    holder: PeerId
    blobs: list[Blob] = Field(min_length=1, max_length=MAX_DELTAS)
    tokens: int = Field(ge=1, lt=1 << 62)
    rounds: int = Field(1, ge=1, lt=1 << 62)
    counted: float = Field(1, gt=0, le=1)
    late: bool = Field(False, description="It was trained on an older commit than the others.")
    codecs: dict[Digest, DeltaCodec] = Field({}, max_length=MAX_DELTAS, description="Where not the mean's own.")

    def codec_of(self, blob: Blob) -> DeltaCodec | None:
        return self.codecs.get(blob.digest)

    @property
    def weight(self) -> float:
        """Work of several rounds is that much longer a delta, so it weighs as one round's tokens do."""
        return self.tokens * self.counted / self.rounds


class Plan(Message):
    """Asks for slice `index` out of `count` of the mean of these parts, by author."""

    stage: Count
    era: Count
    height: Count
    amendment: Count = 0
    last_slices: list[Digest] = Field(max_length=MAX_GROUP, description="Those of the commit that the mean follows.")
    parts: dict[PeerId, Part] = Field(min_length=1, max_length=MAX_GROUP)
    index: Count
    count: int = Field(ge=1, le=MAX_GROUP)


class Reduced(Message):
    """The slice, or why there is none. With neither, the work goes on and the caller asks again."""

    progress: Count = 0
    blob: Blob | None = None
    flagged: list[PeerId] = Field([], max_length=MAX_GROUP)
    unreadable: list[PeerId] = Field([], max_length=MAX_GROUP, description="Holders that it could not read from.")
    undecodable: PeerId | None = Field(None, description="An author whose part is not finite.")

    @property
    def is_final(self) -> bool:
        return bool(self.blob or self.unreadable or self.undecodable)


class Receipt(Message):
    """Unless the deltas are `held`, their download goes on and the caller asks again."""

    held: bool = False


class HistoryRequest(Message):
    stage: Count
    hash: Digest
    have: list[Digest] = Field([], max_length=16)


class History(Message):
    """The payload is commits, one a line, from the one asked for back to a child of one that the caller has."""

    whole: list[bool] = Field([], max_length=1024)


OFFER = Method("offer", OfferRequest, Deltas, "averaging")
REDUCE = Method("reduce", Plan, Reduced, "averaging")
DEPOSIT = Method("deposit", Deltas, Receipt, "averaging")
HISTORY = Method("history", HistoryRequest, History, "averaging", bulk=True)

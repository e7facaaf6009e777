"""What a node tells the others about itself, a few times a second."""

from typing import Annotated

from pydantic import Field

from swarm_node.net.address import Addresses
from swarm_node.net.wire import Count, Message, PeerId, Record
from swarm_node.store.commit import Tip

Rate = Annotated[float, Field(ge=0, le=1e20)]
Loss = Annotated[float, Field(ge=0, le=1e6)]
MAX_WITNESSED = 32
MAX_CLAIMS = 1024


class Holding(Record):
    """The best commit of a stage that a node can serve, and its replica's work since."""

    tip: Tip
    training: bool = Field(False, description="It has a replica; a seed or a backup has only the commit.")
    ready: bool = Field(False, description="The replica is current, so it takes traffic, slices and leadership.")
    leading: bool = False
    tokens: Count = 0
    steps: Count = 0

    @property
    def role(self) -> tuple[object, ...]:
        """What others act on, so that a change in it should reach them at once."""
        return self.tip.hash, self.ready


class Gauges(Record):
    """What only some models have."""

    reconstruction_error: Rate | None = None
    least_expert_load: Rate | None = None
    most_expert_load: Rate | None = None


class Report(Record):
    """Figures for people. Nothing is decided by them."""

    device: str = Field("", max_length=100)
    tokens_per_second: Rate = 0
    accepted: Count = 0
    loss: Loss | None = None
    validation: tuple[Count, Loss] | None = Field(None, description="The round, and the loss.")
    memory: Count = 0
    bytes_sent: Count = 0
    bytes_received: Count = 0
    discarded: Count = 0
    duplicates: Count = 0
    idle: str = Field("", max_length=300)
    gauges: Gauges = Gauges()


class Heartbeat(Message):
    boot: Count = Field(0, description="Differs with every start of its daemon.")
    sequence: Count = 0
    name: str = Field("", max_length=100)
    seed: bool = False
    addresses: Addresses = []
    relay: bool = False
    relayed: bool = False
    orders: Count = 0
    round: Count = Field(0, description="The highest that it has ever heard of.")
    finished: bool = Field(False, description="It holds every stage of the last checkpoint.")
    leaving: bool = False
    feeding: bool = Field(False, description="It may start microbatches, or has some under way.")

    speed: Rate = Field(0, description="Floating-point operations a second.")
    reach: list[Count] = Field([], max_length=256, description="From each first stage, the end of the span that fits.")
    pinned: bool = False
    span: tuple[Count, Count] | None = None
    destination: tuple[Count, Count] | None = Field(None, description="The span that it is leaving for.")
    stalled: bool = Field(False, description="Its compute thread has hung.")
    holdings: dict[Count, Holding] = Field({}, max_length=256)
    claims: dict[Count, Count] = Field({}, max_length=MAX_CLAIMS, description="How far it will read each shard.")
    witnessed: dict[PeerId, Count] = Field(
        {}, max_length=MAX_WITNESSED, description="Tokens exchanged with its busiest neighbours in the last two rounds."
    )
    report: Report = Report()

    def fits(self, stages: int) -> bool:
        return (
            all(span is None or span[0] < span[1] <= stages for span in (self.span, self.destination))
            and len(self.reach) in (0, stages)
            and all(lo <= hi <= stages for lo, hi in enumerate(self.reach))
            and all(stage < stages for stage in self.holdings)
        )

    def hosts(self, stage: int) -> bool:
        return self.span is not None and self.span[0] <= stage < self.span[1]

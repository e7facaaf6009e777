"""The swarm at one moment, worked out from the heartbeats of those who are alive. No I/O."""

import statistics
from collections.abc import Collection, Mapping
from functools import cached_property

from swarm_node.config.run import Run
from swarm_node.net.access import Orders
from swarm_node.roster.heartbeat import Heartbeat, Holding
from swarm_node.store.commit import Anchor, Tip


class View:
    def __init__(
        self, run: Run, beats: Mapping[str, Heartbeat], orders: Orders, unfetchable: Collection[str] = ()
    ) -> None:
        self.run = run
        self.beats = beats
        self.orders = orders
        self.stages = range(len(run.model.stages))
        self._unfetchable = unfetchable

    @cached_property
    def holdings(self) -> list[dict[str, Holding]]:
        """By stage. Only commits that can be fetched compete, and only the organiser starts an era."""
        found: list[dict[str, Holding]] = [{} for _ in self.stages]
        for peer, beat in self.beats.items():
            for stage, holding in beat.holdings.items():
                tip = holding.tip
                # By round 2 every stage has been trained, so initial weights would be a silent fresh start.
                outgrown = tip.height == 0 and tip.era == 0 and self.highest_round > 1
                if tip.era <= self.orders.era and tip.hash not in self._unfetchable and not outgrown:
                    found[stage][peer] = holding
        return found

    @cached_property
    def best(self) -> list[Tip | None]:
        """By stage. Later stages prefer the first stage's side of a fork."""
        first = max((holding.tip for holding in self.holdings[0].values()), key=lambda tip: tip.rank, default=None)

        def merit(tip: Tip) -> tuple[object, ...]:
            return tip.era, first is not None and tip.anchor.is_near(first.anchor), tip.rank

        later = (max((h.tip for h in held.values()), key=merit, default=None) for held in self.holdings[1:])
        return [first, *later]

    def holders(self, stage: int, tip: Tip) -> list[str]:
        return [peer for peer, holding in self.holdings[stage].items() if holding.tip.hash == tip.hash]

    def replicas(self, stage: int) -> dict[str, Holding]:
        return {
            peer: holding
            for peer, holding in self.holdings[stage].items()
            if holding.ready and not self.beats[peer].stalled
        }

    def servers(self, stage: int, anchor: Anchor) -> list[str]:
        """Those who would take a microbatch that set out from this first-stage commit."""
        return [
            peer
            for peer, holding in self.replicas(stage).items()
            if not self.beats[peer].leaving and holding.tip.anchor.is_near(anchor)
        ]

    @cached_property
    def highest_round(self) -> int:
        return max(beat.round for beat in self.beats.values())

    @property
    def round(self) -> int:
        return self.best[0].round if self.best[0] else 0

    @cached_property
    def pending(self) -> dict[str, int]:
        """The first-stage hosts' tokens since the last commit."""
        first = self.best[0]
        claims = {peer: h.tokens for peer, h in self.replicas(0).items() if first and h.tip.hash == first.hash}
        return self.credible(0, claims)

    @cached_property
    def tokens(self) -> int:
        committed = self.best[0].tokens if self.best[0] else 0
        is_last = committed >= self.run.config.training.total_tokens  # what was still in flight is never committed
        return committed if is_last else committed + sum(self.pending.values())

    def credible(self, stage: int, claims: Mapping[str, int]) -> dict[str, int]:
        """Claimed tokens, with any that stands far above both the group and what its neighbours saw cut down."""
        accepted = dict(claims)
        for peer, claim in claims.items():
            if claim <= 2 * self.run.config.diloco.tokens_per_round + 16 * self.run.config.microbatch_tokens:
                continue
            others = [tokens for other, tokens in claims.items() if other != peer and tokens]
            typical = statistics.median_low(others) if others else 0
            seen = sum(beat.witnessed.get(peer, 0) for other, beat in self.beats.items() if other != peer)
            beat = self.beats.get(peer)
            if beat and beat.span == (0, len(self.stages)):
                # A peer with the whole model has no witness, so it is held to the group's pace and its own.
                # Not to its `speed`, which starts as a guess that can be many times too high.
                rates = [self.beats[other].report.tokens_per_second for other in claims if other in self.beats]
                faster = max(1, beat.report.tokens_per_second / max(statistics.median_low(rates), 1))
                limit = int(8 * typical * faster) if others else claim
            else:
                limit = max(4 * typical, 2 * seen)
            if claim > limit:
                # Never to nothing: the witnesses of an honest peer may have died.
                accepted[peer] = max(typical, seen // 2, self.run.config.microbatch_tokens)
        return accepted

    @cached_property
    def aligned(self) -> bool:
        """Whether the best commits make a checkpoint."""
        first = self.best[0]
        return first is not None and all(tip is not None and tip.anchor == first.anchor for tip in self.best)

    @cached_property
    def finished(self) -> bool:
        first = self.best[0]
        idle = not any(self.pending.values()) and not any(beat.feeding for beat in self.beats.values())
        stopped = self.orders.state == "stop" and idle
        if not (first and self.aligned and first.era == self.orders.era):
            return False
        return stopped or first.tokens >= self.run.config.training.total_tokens

    @cached_property
    def gaps(self) -> list[int]:
        """The stages that training goes around, under layer drop: nobody serves them, but their state is safe."""
        if (first := self.best[0]) is None or not self.run.droppable or self.tokens == 0:
            return []
        return [stage for stage in self.run.droppable if self.best[stage] and not self.servers(stage, first.anchor)]

    @cached_property
    def obstacle(self) -> str | None:
        """Why no microbatch can be trained now."""
        if self.orders.state != "train":
            return f"the organiser has {'paused' if self.orders.state == 'pause' else 'stopped'} the run"
        for stage in (stage for stage in self.stages if stage not in self.gaps):
            lo, hi = self.run.model.stages[stage].blocks
            first = self.best[0]
            if self.best[stage] is None and self.highest_round > 0:
                return f"the state of blocks {lo}:{hi} is missing; start a seed or a peer whose folder holds it"
            if not any(beat.hosts(stage) and not beat.leaving for beat in self.beats.values()):
                return f"no peer hosts blocks {lo}:{hi}"
            if first is None or not self.servers(stage, first.anchor):
                return f"blocks {lo}:{hi} are loading"
        ready = {peer for stage in self.stages for peer in self.replicas(stage)}
        wanted = self.run.config.training.min_peers
        if len(ready) < wanted and self.tokens == 0:
            return f"{len(ready)} of {wanted} peers are ready (training.min_peers)"
        return None

"""Who hosts which stages. Every peer runs this on the same heartbeats and gets the same answer. No I/O.

A span is `(lo, hi)` in stages. A peer gives each stage of its span `speed / cost of the span` tokens a second, and
the swarm is as fast as its slowest stage.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

Span = tuple[int, int]

# A peer leaves a stage only if that stays this much faster than the slowest, so nobody has reason to move back.
CLEAR_MARGIN = 1.25
_SEARCHED = 10  # the search for a cover takes time exponential in its peers


@dataclass(frozen=True)
class Volunteer:
    speed: float
    reach: Sequence[int]  # from each first stage, the end of the longest span that fits
    span: Span | None = None
    pinned: bool = False
    serving: bool = True  # and not still on its way to its span, or downloading it

    def choices(self) -> list[Span]:
        """The longest spans only: each cut costs the link more than balance could win back."""
        spans = [(lo, hi) for lo, hi in enumerate(self.reach) if hi > lo]
        return [(lo, hi) for lo, hi in spans if lo == 0 or self.reach[lo - 1] < hi]


def _with(rates: Sequence[float], costs: Sequence[float], speed: float, span: Span) -> list[float]:
    share = speed / sum(costs[span[0] : span[1]])
    return [rate + share if span[0] <= stage < span[1] else rate for stage, rate in enumerate(rates)]


def throughputs(costs: Sequence[float], peers: Mapping[str, Volunteer]) -> list[float]:
    rates = [0.0] * len(costs)
    for _, peer in sorted(peers.items()):
        if peer.span:
            rates = _with(rates, costs, peer.speed, peer.span)
    return rates


def assign(costs: Sequence[float], peers: Mapping[str, Volunteer]) -> dict[str, Span]:
    """Spans for those who have none. The fastest choose first, so that the slow ones even out what is left."""
    waiting = {name: peer for name, peer in sorted(peers.items()) if peer.span is None and peer.choices()}
    chosen = _spread(costs, peers, waiting, {})
    hosted = {stage for peer in peers.values() if peer.span for stage in range(*peer.span)}
    if len(hosted.union(*(range(*span) for span in chosen.values()))) < len(costs):
        return _spread(costs, peers, waiting, _cover(len(costs), hosted, waiting) or {})
    return chosen


def _spread(
    costs: Sequence[float], peers: Mapping[str, Volunteer], waiting: Mapping[str, Volunteer], fixed: dict[str, Span]
) -> dict[str, Span]:
    rates, chosen = throughputs(costs, peers), {}
    for name in sorted(waiting, key=lambda name: (name not in fixed, -waiting[name].speed, name)):
        spans = [fixed[name]] if name in fixed else waiting[name].choices()
        options = {span: _with(rates, costs, waiting[name].speed, span) for span in spans}
        chosen[name] = max(options, key=lambda span: sorted(options[span]))
        rates = options[chosen[name]]
    return chosen


def _cover(stages: int, hosted: set[int], waiting: Mapping[str, Volunteer]) -> dict[str, Span] | None:
    """Spans that leave no gap. Where memory is tight, the order in which peers line up decides whether they fit."""

    @functools.cache
    def search(start: int, names: tuple[str, ...]) -> dict[str, Span] | None:
        gap = next((stage for stage in range(start, stages) if stage not in hosted), None)
        if gap is None:
            return {}
        for name in names:
            reach = waiting[name].reach
            others = tuple(other for other in names if other != name)
            if reach[gap] > gap and (rest := search(reach[gap], others)) is not None:
                return rest | {name: (reach.index(reach[gap]), reach[gap])}
        return None

    return search(0, tuple(sorted(waiting, key=lambda name: -sum(waiting[name].reach))[:_SEARCHED]))


def move(costs: Sequence[float], peers: Mapping[str, Volunteer]) -> tuple[str, Span] | None:
    """The one peer that should change its span now: the lowest id that can lift the slowest stage."""
    if assign(costs, peers):
        return None  # newcomers go first, and at no cost
    rates = throughputs(costs, peers)
    slowest = min(rates)
    hosts = _hosts(len(costs), peers.values())
    serving = _hosts(len(costs), [peer for peer in peers.values() if peer.serving])
    nudge = None
    for name, peer in sorted(peers.items()):
        if peer.span is None or peer.pinned:
            continue
        without, others = _with(rates, costs, -peer.speed, peer.span), _count(hosts, peer.span, -1)
        needed_at = [s for s in range(*peer.span) if peer.serving and serving[s] == 1]
        better = {}
        for span in peer.choices():
            after, counts = _with(without, costs, peer.speed, span), _count(others, span, 1)
            if any(hosts[s] and not counts[s] for s in range(len(costs))):
                continue
            if any(not span[0] <= stage < span[1] for stage in needed_at):
                continue
            safe = all(new >= min(old * 0.999, CLEAR_MARGIN * slowest) for old, new in zip(rates, after, strict=True))
            lifts = any(counts[s] > hosts[s] and rates[s] <= slowest * 1.001 for s in range(len(costs)))
            if safe and lifts:
                better[span] = sorted(after)
            elif nudge is None and 0 in hosts and _distance_to_gap(counts) < _distance_to_gap(hosts):
                nudge = name, span
        if better:
            return name, max(better, key=lambda span: better[span])
    return nudge


def _hosts(stages: int, peers: Collection[Volunteer]) -> list[int]:
    return [sum(1 for peer in peers if peer.span and peer.span[0] <= stage < peer.span[1]) for stage in range(stages)]


def _count(hosts: Sequence[int], span: Span, change: int) -> list[int]:
    return [count + change * (span[0] <= stage < span[1]) for stage, count in enumerate(hosts)]


def _distance_to_gap(hosts: Sequence[int]) -> int:
    """From a spare host to an uncovered stage. Peers in between can pass the slack along, one move each."""
    spare = [stage for stage, count in enumerate(hosts) if count > 1]
    gaps = [stage for stage, count in enumerate(hosts) if count == 0]
    return min((abs(a - b) for a in spare for b in gaps), default=len(hosts))

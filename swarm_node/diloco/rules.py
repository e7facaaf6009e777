"""The outer step's decisions, as pure functions of a view."""

import itertools
import statistics
from collections import Counter
from collections.abc import Collection, Iterable

from swarm_node.blobs import sha256
from swarm_node.roster.view import View
from swarm_node.store.commit import Commit, Tip

# How long a stage waits for a better commit of its own before it attaches itself to a far first-stage commit.
FAR_ANCHOR_SECONDS = 20


def _drawn(peers: Iterable[str], salt: str) -> list[str]:
    return sorted(peers, key=lambda peer: sha256(f"{salt}/{peer}".encode()))


def target(view: View, stage: int, mine: Tip | None) -> Tip | None:
    """The commit to move to. A node only moves up, and never away from the first stage's side of a fork."""
    best, first = view.best[stage], view.best[0]
    if best is None or mine is None or best.rank > mine.rank:
        return best
    if first is not None and mine.anchor.is_near(first.anchor):
        return None
    highest = max((holding.tip for holding in view.holdings[stage].values()), key=lambda tip: tip.rank)
    return highest if highest.rank > mine.rank else None


def is_current(mine: Tip, goal: Tip | None) -> bool:
    """A replica goes on training during one outer step, and while it changes to a sibling."""
    return goal is None or (goal.era == mine.era and goal.parent in (mine.hash, mine.parent))


def offenders(history: Iterable[Commit]) -> set[str]:
    """Peers flagged in several of the last rounds. They still contribute, but lead last and own no slice."""
    flags = Counter(peer for commit in itertools.islice(history, 8) for peer in commit.header.flagged)
    return {peer for peer, count in flags.items() if count >= 3}


def group(view: View, stage: int, mine: Tip, avoided: Collection[str] = ()) -> list[str]:
    """The replicas that can contribute to this commit's child, in the order in which they would lead."""
    members = [peer for peer, held in view.replicas(stage).items() if held.tip.hash in (mine.hash, mine.parent)]
    return sorted(
        _drawn(members, f"{stage}/{mine.round}"), key=lambda peer: (peer in avoided, view.beats[peer].leaving)
    )


def close_after(view: View, stage: int, mine: Tip) -> float | None:
    """For how many seconds the round must have been due before it is closed; None while it is not."""
    first = view.best[0]
    if first is None or first.era != view.orders.era or mine.era != first.era:
        return None
    if stage == 0:
        return 0 if mine.hash == first.hash and _round_is_full(view, first) else None
    if mine.anchor == first.anchor:
        return None
    return 0 if first.anchor.parent in (mine.anchor.hash, mine.anchor.parent) else FAR_ANCHOR_SECONDS


def is_carried_along(view: View, stage: int, mine: Tip) -> bool:
    """Whether a stage that is being skipped is due a commit, which it has no replica to lead."""
    due = stage in view.gaps and not view.replicas(stage) and view.best[stage] == mine
    return due and close_after(view, stage, mine) is not None


def _round_is_full(view: View, first: Tip) -> bool:
    config = view.run.config
    size, pending = config.diloco.tokens_per_round, sum(view.pending.values())
    # Waiting for the other stages keeps every stage within one round of a checkpoint.
    if pending == 0 or not view.aligned or first.tokens >= config.training.total_tokens:
        return False
    if view.tokens >= config.training.total_tokens or view.orders.state != "train" or _someone_hands_over(view):
        return True
    # Ending on multiples of the size keeps the heartbeats' delay from adding up over rounds.
    planned = (first.tokens + size // 2) // size * size + size - first.tokens
    if pending < planned:
        return False
    step_tokens = config.microbatch_tokens * config.training.microbatches_per_step
    enough = max(size, config.diloco.min_steps * step_tokens * max(len(view.replicas(s)) for s in view.stages))
    steps = min(_median_steps(view, stage) for stage in view.stages if stage not in view.gaps)
    if pending < 4 * enough and steps < config.diloco.min_steps:
        return False
    return pending >= 2 * enough or _has_second_copies(view)


def _median_steps(view: View, stage: int) -> int:
    steps = [holding.steps for holding in view.replicas(stage).values() if holding.tokens]
    return statistics.median_high(steps) if steps else 0


def _someone_hands_over(view: View) -> bool:
    return any(
        beat.leaving and beat.hosts(stage) and holding.ready and holding.tokens
        for beat in view.beats.values()
        for stage, holding in beat.holdings.items()
    )


def _has_second_copies(view: View) -> bool:
    copies = min(2, len(view.beats))
    return all(tip and len(view.holders(stage, tip)) >= copies for stage, tip in enumerate(view.best))


def backup(view: View, stage: int) -> str | None:
    """The peer that keeps a copy of a stage with a single replica, so that its loss needs no seed."""
    staying = {peer: beat for peer, beat in view.beats.items() if not beat.seed and not beat.leaving}
    if sum(holding.training for peer, holding in view.holdings[stage].items() if peer in staying) > 1:
        return None
    return next(iter(_drawn((peer for peer, beat in staying.items() if not beat.hosts(stage)), str(stage))), None)


def is_spare(view: View, stage: int, me: str, mine: Tip) -> bool:
    """Whether two others have moved on from a copy that we no longer keep up."""
    ahead = [h for peer, h in view.holdings[stage].items() if peer != me and h.tip.rank > mine.rank]
    return len(ahead) >= 2 and view.aligned and all(h.tip.height > mine.height + 2 for h in ahead[:2])

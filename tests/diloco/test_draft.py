"""What a leader makes of owners' complaints."""

import random

import pytest

from swarm_node.diloco.draft import Draft, after_failures
from tests.simulation.toys import part


def draft_of(peers):
    parts = {peer: part(10).model_copy(update={"holder": peer}) for peer in peers}
    return Draft(peers[0], {}, parts, list(peers))


def test_one_owners_word_costs_that_owner_its_slice_and_nobody_their_work():
    after = after_failures(draft_of("abcd"), {"d": "bc"}, [])
    assert after.holders == set("abcd") and set(after.owners) == set("abc")


@pytest.mark.parametrize("unreadable", [{"a": "d"}, {"b": "d", "c": "d"}], ids=["the leader", "most owners"])
def test_a_holder_that_cannot_be_read_waits_for_a_later_round(unreadable):
    after = after_failures(draft_of("abcd"), unreadable, [])
    assert after.holders == set("abc") and not after.refused


@pytest.mark.parametrize("seed", range(200))
def test_complaints_flag_nobody_and_each_leads_to_a_smaller_attempt(seed):
    rng = random.Random(seed)
    peers = "abcdefgh"[: rng.randint(2, 8)]
    before = draft_of(peers)
    complainers = rng.sample(peers, rng.randint(1, len(peers)))
    unreadable = {owner: rng.sample([p for p in peers if p != owner], 1) for owner in complainers}
    silent = [peer for peer in peers[1:] if peer not in unreadable and rng.random() < 0.2]
    after = after_failures(before, unreadable, silent)
    assert not after.flagged and not after.refused
    assert len(after.owners) == len(before.owners) and not set(silent) & set(after.owners)
    assert len(after.holders) + len(set(after.owners)) < 2 * len(peers)

"""Which of three answers to one microbatch is blamed."""

import random

import numpy as np
import pytest

from swarm_node.pipeline.probes import Answer, Probes


def probes(losses=(2, 2, 2)):
    made = Probes(cuts=1)
    for round_, loss in enumerate(losses):
        made.note(round_, loss)
    return made


def answers(seed, spread=0.5):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=4096)
    return {peer: Answer(rng.uniform(1.97, 2.03), shared + spread * rng.normal(size=4096)) for peer in "abc"}


@pytest.mark.parametrize("spread", [0, 0.5, 1.5, 10])
def test_honest_replicas_are_not_blamed_however_far_they_have_drifted(spread):
    assert not any(probes().odd_one(answers(seed, spread)) for seed in range(100))


@pytest.mark.parametrize("fault", ["noise", "nothing", "flipped", "huge", "a higher loss"])
def test_the_one_that_disagrees_with_two_is_blamed(fault):
    for seed in range(20):
        given = answers(seed)
        loss, gradient = given["b"]
        noise = np.random.default_rng(1000).normal(size=4096)
        false = {"noise": noise, "nothing": 0 * noise, "flipped": -gradient, "huge": 30 * gradient}
        given["b"] = Answer(loss, false[fault]) if fault in false else Answer(2.6, gradient)
        assert probes().odd_one(given) == "b"


def test_a_loss_that_only_lags_behind_a_fast_fall_is_no_fault():
    given = answers(0)
    given["b"] = given["b"]._replace(loss=2.6)
    assert probes([4, 3, 2]).odd_one(given) is None and probes([2]).odd_one(given) is None


def test_only_failures_in_a_row_count_and_each_brings_the_next_probe_forward():
    made, given = probes(), answers(0)
    assert [made.record(given, odd, 1) for odd in ("b", "b", None, "b", "b")] == [False] * 5
    assert all(made.is_due("b", 2) for _ in range(20))
    assert made.record(given, "b", 1)


@pytest.mark.parametrize(("excess", "least", "most"), [(0, 0.01, 0.03), (0.5, 0.05, 1)])
def test_routes_whose_losses_stand_out_are_probed_sooner(excess, least, most):
    random.seed(0)
    made, peers = probes(), random.choices("abc", k=10_000)
    due = [made.is_due(peer, random.gauss(2 + excess * (peer == "b"), 0.1)) for peer in peers]
    assert least < np.mean(due) < most

import pytest

from swarm_node.pipeline.health import DIVERGED_AFTER, FeedHealth


def test_a_few_bad_batches_are_no_divergence():
    health = FeedHealth(256, 0)
    for status in (["not-finite"] * (DIVERGED_AFTER - 1) + ["done"]) * 3:
        health.record(status, 0, "commit", 0)
        assert not health.diverged and not health.blockage(None, False, 100)


@pytest.mark.parametrize(("status", "loss"), [("not-finite", 0), ("done", 1000)])
def test_a_run_that_keeps_failing_pauses_and_tries_again_after_a_rollback(status, loss):
    health = FeedHealth(256, 0)
    for _ in range(DIVERGED_AFTER):
        health.record(status, loss, "commit", 0)
    assert "diverged" in health.blockage(None, False, 0) and not health.may_try("commit", 1)
    assert health.may_try("an older commit", 1)
    health.record("done", 5, "an older commit", 1)
    assert not health.diverged


def test_microbatches_that_find_no_way_are_reported_after_a_while():
    health = FeedHealth(256, 0)
    health.record("no-route", 0, "commit", 0)
    assert not health.blockage(None, False, 1) and "no way through" in health.blockage(None, False, 20)

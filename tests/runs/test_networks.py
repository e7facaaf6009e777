"""NAT and partitions, in network namespaces that have no link to the machine's network."""

import pytest

from tests.swarm import Swarm, accepted


def train_behind_two_nats(lab, folder):
    with Swarm(folder) as swarm:
        swarm.seed(host=lab.public_host())
        peers = [swarm.peer(blocks, host=lab.nat_host()) for blocks in ("0:1", "1:2")]
        swarm.rounds(2)
        swarm.until(lambda: all(peer.stats()[-1]["bytes_sent"]["pipeline"] > 1 << 20 for peer in peers), "a megabyte")
        assert all("through a relay" in peer.log for peer in peers)
        swarm.finish()
        assert all(line["peers"] == 2 for peer in peers for line in peer.stats()[:-3] if line["tokens"])


@pytest.mark.parametrize("start", [0, *(pytest.param(start, marks=pytest.mark.slow) for start in range(1, 10))])
def test_two_peers_behind_their_own_nats_train_one_pipeline(lab, tmp_path, start):
    train_behind_two_nats(lab, tmp_path)


@pytest.mark.slow
def test_peers_behind_nat_move_to_a_public_peer_when_the_seed_dies(lab, swarm):
    seed = swarm.seed(host=lab.public_host())
    first, last = swarm.peer("0:1", host=lab.nat_host()), swarm.peer("1:2", host=lab.nat_host())
    swarm.rounds(1)
    public = swarm.peer("0:1", host=lab.public_host())
    swarm.contributing(public)
    seed.kill()
    swarm.status(lambda status: not status["seeds"], "loss of the seed", last)
    swarm.rounds(2, seen_by=last)
    swarm.contributing(first, last, seen_by=first)


def test_a_partition_heals_into_one_checkpoint_from_one_side(lab, swarm):
    left, right = lab.public_host(), lab.public_host()
    swarm.seed({"checkpoints.keep": 1000}, host=left)
    sides = [[swarm.peer(blocks, host=host) for blocks in ("0:1", "1:2")] for host in (left, right)]
    swarm.contributing(*swarm.peers)
    lab.partition([left], [right])
    for side in sides:
        swarm.status(lambda status: len(status["peers"]) == 2, "split", side[0])
    for side in sides:
        swarm.rounds(3, seen_by=side[0])
    # What each stage of each side has trained on alone: who has credit, and how much.
    apart = [[peer.store().best(stage).header.credits[peer.id] for stage, peer in enumerate(side)] for side in sides]

    lab.heal()
    for peer in swarm.peers:
        swarm.status(lambda status: len(accepted(status)) == 4, "healing", peer)
    swarm.contributing(*swarm.peers)
    swarm.order("pause")
    checkpoint = swarm.finish()

    discarded = [[max(line["discarded"] for line in peer.stats()) for peer in side] for side in sides]
    kept = [
        [checkpoint[s].header.credits[peer.id] >= apart[i][s] for s, peer in enumerate(side)]
        for i, side in enumerate(sides)
    ]
    lost = [[tokens >= 2 * 1920 for tokens in side] for side in discarded]
    assert sorted(lost) == [[False, False], [True, True]], discarded
    assert kept[lost.index([False, False])] == [True, True]


@pytest.mark.slow
def test_nobody_is_dropped_while_microbatches_fill_a_thin_uplink(lab, swarm):
    """Each is 4.2 MB, so sixteen of them are 108 s of a 5 Mbit/s link."""
    shape = {"data.sequence_length": 256, "training.microbatch_size": 64, "compression.activations": "fp32"}
    flood = {"training.in_flight": 16, "training.microbatches_per_step": 16, "diloco.tokens_per_round": 10**8}
    swarm.seed(shape | flood, host=lab.public_host())
    first, last = swarm.peer("0:1", host=lab.public_host(5, delay_ms=25)), swarm.peer("1:2", host=lab.public_host())
    swarm.status(lambda status: status["tokens"] >= 16 * 64 * 256, "sixteen microbatches", seconds=280)
    for peer in (first, last):
        assert all(line["peers"] == 2 for line in peer.stats() if line["tokens"])
    assert not any(entry["duplicates"] for entry in swarm.status()["peers"])

"""Heartbeats do not wait behind bulk data: the window and the gauge, against a modelled link."""

import heapq
import random

import pytest

from swarm_node.net.uplink import QUEUE_SECONDS, SMALLEST_FRAME, Gauge, Window

MBIT = 125_000


def flood(rate, round_trips, seconds=60):
    """Senders that always have more share one queue. Returns the link's use, its longest late queue, and the gauge."""
    windows, gauge, answers = [Window() for _ in round_trips], Gauge(None), []
    now = free = longest = carried = 0
    gauge.start(now)
    for window, round_trip in zip(windows, round_trips, strict=True):
        window.saw_round_trip(round_trip, now)
    while now < seconds:
        for index, window in enumerate(windows):
            while window.has_room(size := window.frame_size(now)):
                free = max(free, now) + size / rate
                longest = max(longest, free - now)
                heapq.heappush(answers, (free + round_trips[index], index, window.send(size, now)))
        now, index, frame = heapq.heappop(answers)
        gauge.deliver(frame.size, windows[index].acknowledge(frame, now), now)
        carried += frame.size
    return carried / now / rate, longest, gauge.rate


@pytest.mark.parametrize("seed", range(20))
def test_a_link_is_kept_full_with_a_short_queue_and_its_rate_is_found(seed):
    rng = random.Random(seed)
    rate, peers = rng.choice([1, 5, 20, 100]) * MBIT, rng.choice([1, 2, 15])
    use, queue, measured = flood(rate, [rng.uniform(0.01, 0.3) for _ in range(peers)])
    assert use > 0.9 and measured == pytest.approx(rate, rel=0.25)
    assert queue < 3 * QUEUE_SECONDS + 4 * SMALLEST_FRAME * peers / rate  # each window starts at four frames


def test_a_link_that_was_never_full_has_no_rate():
    gauge = Gauge(None)
    gauge.start(0)
    for second in range(10):
        gauge.deliver(1000, False, second)
    assert gauge.rate == 0 and Gauge(5000).rate == 5000

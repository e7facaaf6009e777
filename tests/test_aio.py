"""Paced wake-ups and cancellation, in virtual time."""

import asyncio
import contextlib
import itertools
import random

import pytest

from swarm_node import aio
from tests.simulation.loop import simulate

PAUSE = 0.4


@pytest.mark.parametrize("seed", range(10))
def test_a_flood_of_changes_wakes_a_waiter_seldom_and_none_is_missed(seed):
    rng, signal, changes, looks = random.Random(seed), aio.Signal(), [], []

    async def keep_looking():
        while True:
            await signal.wait(3600)
            looks.append(aio.now())

    async def main():
        looking = asyncio.create_task(keep_looking())
        for _ in range(300):
            await asyncio.sleep(rng.expovariate(30) if rng.random() < 0.98 else 5)
            changes.append(aio.now())
            signal.notify_paced(PAUSE)
        await asyncio.sleep(5)
        await aio.cancel([looking])

    simulate(main())
    assert all(later - earlier > PAUSE - 1e-9 for earlier, later in itertools.pairwise(looks))
    assert all(any(0 <= look - change <= PAUSE + 1e-9 for look in looks) for change in changes)
    assert all(later in looks for earlier, later in itertools.pairwise(changes) if later - earlier > 3 * PAUSE)


@pytest.mark.parametrize("lost", [1, 3])
def test_a_task_that_loses_its_cancellation_still_ends_and_its_owner_tidies_up(lost):
    tidied = []

    async def poll():
        for _ in range(lost):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(3600)
        await asyncio.sleep(3600)

    async def own():
        tasks = aio.Tasks()
        try:
            await asyncio.wait([tasks.spawn(poll())])
        finally:
            await tasks.close()
            tidied.append(aio.now())

    async def main():
        started, owner = aio.now(), asyncio.create_task(own())
        await asyncio.sleep(1)
        await aio.cancel([owner])
        assert len(tidied) == 1 and tidied[0] - started < 60

    simulate(main())

"""A peer behind NAT is reached within seconds, whatever is wrong with some of its relays. Real daemons, on loopback."""

import asyncio
import contextlib
import socket

import psutil
import pytest

from swarm_node import aio
from swarm_node.net.access import Access
from swarm_node.net.address import is_relayed
from swarm_node.net.libp2p import Daemon, DaemonOptions
from swarm_node.net.network import Network
from tests.net.conftest import LOOPBACK

WELL_UNDER_THREE_MINUTES = 45


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def home(stack, keys):
    network = Network(DaemonOptions(LOOPBACK, keys[1].path), Access(keys[1].id))
    stack.push_async_callback(network.stop)
    await network.start()
    return network


@pytest.fixture
def add_relay(stack, home):
    async def add(listen=LOOPBACK):
        relay = await Daemon.start(DaemonOptions(listen, mode="relay"))
        stack.push_async_callback(relay.stop)
        home.book[relay.id] = [address for address in await relay.addresses() if not is_relayed(address)]
        return relay

    return add


async def dial_until_reached(peer, address):
    async with asyncio.timeout(WELL_UNDER_THREE_MINUTES):
        while True:
            caller = await Daemon.start(DaemonOptions(LOOPBACK))  # a new one each time: a failed dial backs off
            try:
                with contextlib.suppress(ConnectionError):
                    return await caller.connect(peer, [address])
            finally:
                await caller.stop()


async def assert_reached_through(home, *relays):
    circuits = {f"{host}/p2p/{relay.id}/p2p-circuit" for relay in relays for host in home.book[relay.id]}
    assert set(home.addresses) == circuits
    for circuit in circuits:
        await dial_until_reached(home.daemon.id, circuit)


async def test_a_relay_with_two_addresses_serves_on_both(home, add_relay):
    relay = await add_relay((*LOOPBACK, "/ip4/127.0.0.2/tcp/0"))
    assert len(home.book[relay.id]) == 2
    await home.use_relays([relay.id])
    await assert_reached_through(home, relay)


async def test_dead_and_silent_relays_are_passed_over(home, add_relay, stack):
    dead, silent, replaced, sound = [await add_relay() for _ in range(4)]
    for relay in (dead, silent, replaced):
        await relay.stop()
    for relay in (dead, silent):
        port = stack.enter_context(socket.socket())
        port.bind(("127.0.0.1", 0))
        home.book[relay.id] = [f"/ip4/127.0.0.1/tcp/{port.getsockname()[1]}"]
    port.listen()
    home.book[replaced.id] = home.book[sound.id]
    await home.use_relays([dead.id, silent.id, replaced.id, sound.id])
    await assert_reached_through(home, sound)

    daemon = home.daemon
    await home.use_relays([dead.id])
    assert home.daemon is daemon and home.needs_relays([dead.id])


@pytest.mark.slow
async def test_an_address_of_a_relay_that_leads_to_another_node_is_not_reserved_on(home, add_relay):
    relay, other = await add_relay(), await add_relay()
    (true_address,) = home.book[relay.id]
    home.book[relay.id].insert(0, *home.book[other.id])
    await home.use_relays([relay.id])
    assert home.options.relays == (f"{true_address}/p2p/{relay.id}",)


@pytest.mark.slow
async def test_a_daemon_that_crashed_comes_back_without_the_relay_that_died_meanwhile(home, add_relay, stack):
    lost, kept = await add_relay(), await add_relay()
    await home.use_relays([lost.id, kept.id])
    await assert_reached_through(home, lost, kept)
    assert not home.needs_relays([lost.id, kept.id]) and home.needs_relays([kept.id])

    stack.push_async_callback(aio.cancel, [asyncio.create_task(home.watch())])
    await lost.stop()
    home.book[lost.id] = home.book[kept.id]
    psutil.Process(home.daemon.pid).kill()
    async with asyncio.timeout(WELL_UNDER_THREE_MINUTES):
        while len(home.addresses) == 2:
            await asyncio.sleep(0.05)
    await assert_reached_through(home, kept)
    assert not home.needs_relays([kept.id]) and home.needs_relays([lost.id])


@pytest.mark.slow
async def test_later_on_a_daemon_is_kept_until_its_last_relay_is_lost(home, add_relay, monkeypatch):
    monkeypatch.setattr("swarm_node.net.network._EARLY_LOSS_SECONDS", 0)
    first, second = await add_relay(), await add_relay()
    await home.use_relays([first.id, second.id])
    assert not home.needs_relays([second.id]) and home.needs_relays([])

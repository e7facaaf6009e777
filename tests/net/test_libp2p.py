"""Pins the private parts of hivemind that net/libp2p.py leans on."""

import asyncio

import psutil
import pytest

from swarm_node.net.libp2p import Daemon, DaemonOptions
from tests.net.conftest import LOOPBACK, charter_of, echoes, gate


@pytest.mark.parametrize("mode", ["plain", "relay", "relayed"])
async def test_one_daemon_starts_with_our_flags_and_no_port_mapping(keys, mode, monkeypatch):
    started = []

    async def recording(*args, spawn=asyncio.subprocess.create_subprocess_exec, **options):
        started.append(args)
        assert "-natPortMap=0" in args  # before it starts, so that a failure probes no gateway
        return await spawn(*args, **options)

    monkeypatch.setattr(asyncio.subprocess, "create_subprocess_exec", recording)
    daemon = await Daemon.start(DaemonOptions(LOOPBACK, keys[0].path, mode=mode))
    try:
        flags = psutil.Process(daemon.pid).cmdline()
        assert len(started) == 1 and "-relayDiscovery=0" in flags
        assert (f"-relayDataLimit={1 << 60}" in flags) == (mode == "relay")
        assert daemon.id == keys[0].id
    finally:
        await daemon.stop()


async def test_a_peer_is_dialled_by_address_and_a_daemons_death_is_seen(keys, start):
    charter = charter_of(keys[0])
    server, caller = [await start(key, gate(key, charter)) for key in keys[:2]]
    assert await echoes(caller, server)
    with pytest.raises(ConnectionError):  # whoever answers there cannot prove that id
        await caller.daemon.connect(keys[2].id, server.addresses)
    psutil.Process(server.daemon.pid).kill()
    await asyncio.wait_for(server.daemon.exited(), 30)

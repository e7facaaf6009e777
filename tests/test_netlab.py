"""The lab does what the NAT tests, the partition tests and the benchmarks rely on."""

import ipaddress
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.netlab import Host, Lab

pytestmark = pytest.mark.skipif(Lab.unavailable() is not None, reason=str(Lab.unavailable()))


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


def socket_on(host: Host) -> socket.socket:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(host.enter).result()
        made = thread.submit(socket.socket).result()
    made.settimeout(5)
    return made


def connect(client: Host, server: Host, address: str | None = None, timeout: float = 5):
    with socket_on(server) as listener:
        listener.bind((server.ip, 0))
        listener.listen()
        near = socket_on(client)
        near.settimeout(timeout)
        try:
            near.connect((address or server.ip, listener.getsockname()[1]))
        except OSError:
            near.close()
            raise
        far, _ = listener.accept()
    far.settimeout(timeout)
    return near, far


def megabits(sender: socket.socket, receiver: socket.socket, size: int) -> float:
    """The rate over the second half of a transfer, after TCP's slow start."""
    with ThreadPoolExecutor(1) as thread, receiver.makefile("rb") as stream:
        thread.submit(sender.sendall, bytes(size))
        stream.read(size // 2)
        start = time.monotonic()
        stream.read(size // 2)
        return size / 2 * 8 / 1e6 / (time.monotonic() - start)


def test_nat_lets_connections_out_but_not_in(lab):
    public, home = lab.public_host(), lab.nat_host()
    assert ipaddress.ip_address(public.ip).is_global and ipaddress.ip_address(home.ip).is_private
    near, far = connect(home, public)
    with near, far:
        assert far.getpeername()[0] == home.public_ip != home.ip
    with pytest.raises(TimeoutError):
        connect(public, home, home.public_ip, timeout=0.3)
    with pytest.raises(OSError):
        connect(public, home, timeout=0.3)


def test_a_partition_drops_packets_until_it_heals(lab):
    left, right, neutral = lab.nat_host(), lab.public_host(), lab.public_host()
    near, far = connect(left, right)
    with near, far:
        lab.partition([left], [right])
        near.sendall(b"x")
        far.settimeout(0.3)
        with pytest.raises(TimeoutError):
            far.recv(1)
        for end in (*connect(left, neutral), *connect(right, neutral)):
            end.close()
        lab.heal()
        far.settimeout(10)
        assert far.recv(1) == b"x"


def test_a_home_link_has_its_round_trip_and_rate(lab):
    a, b = lab.public_host(mbit=20, delay_ms=25), lab.public_host(delay_ms=25)
    near, far = connect(a, b)
    with near, far:
        trips = []
        for _ in range(5):
            start = time.monotonic()
            near.sendall(b"x")
            far.sendall(far.recv(1))
            near.recv(1)
            trips.append(time.monotonic() - start)
        assert 0.1 <= min(trips) < 0.12
        assert 12 < megabits(near, far, 5_000_000) < 23
        assert 5_000_000 < a.bytes_sent() < 6_000_000
        a.shape(5)
        assert 3 < megabits(far, near, 1_500_000) < 7


def test_labs_coexist_and_leave_nothing_behind(lab):
    kept = lab.public_host()
    with Lab() as other:
        host = other.public_host(delay_ms=1)
        assert host.ip == kept.ip and host.namespace != kept.namespace
        child = subprocess.Popen(host.command(["sh", "-c", "echo; exec sleep 60"]), stdout=subprocess.PIPE)
        child.stdout.readline()
    child.communicate(timeout=5)
    assert not list(Path("/run/netns").glob(host.namespace.removesuffix("1") + "*"))
    assert Path("/run/netns", kept.namespace).exists()

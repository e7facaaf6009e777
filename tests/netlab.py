"""A small internet made of network namespaces, with no link to the machine's own network.

    with Lab() as lab:
        seed, home = lab.public_host(), lab.nat_host()
        subprocess.run(home.command(["some-client", seed.ip]))

Every public host and every NAT router hangs off one hub, which routes between them and enforces partitions.
"""

import ctypes
import fcntl
import functools
import json
import os
import secrets
import select
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

CLONE_NEWNET = 0x40000000
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x0001, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x01, 0x02
BATCH_BYTES = 16384  # the most that TCP hands to a delay line at once

NAT_RULES = """
table ip home {
    chain postrouting { type nat hook postrouting priority srcnat; oifname "eth0" %s; }
    chain forward { type filter hook forward priority 0; iifname "eth0" ct state != { established, related } drop; }
    chain input { type filter hook input priority 0; iifname "eth0" ct state != { established, related } drop; }
}
"""
# The outer port of a connection: the inner one, another that depends only on that, or a new one for each destination.
PORT_RULES = {
    "kept": "masquerade",
    "changed": "meta l4proto { tcp, udp } masquerade to :20000-29999",
    "random": "masquerade fully-random",
}
HUB_RULES = "table ip hub { chain partition { type filter hook forward priority 0; }; }"


def _run(line: str, stdin: str | None = None) -> str:
    done = subprocess.run(line.split(), input=stdin, capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise RuntimeError(f"`{line}` failed: {done.stderr.strip()}")
    return done.stdout


def _nft(namespace: str, rules: str) -> None:
    _run(f"ip netns exec {namespace} nft -f -", rules + "\n")


def _enter(namespace: str) -> None:
    with open(f"/run/netns/{namespace}") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


def _inside(namespace: str, action: Callable[[], T]) -> T:
    """Run `action` in a namespace. setns moves one thread only, so a throw-away thread leaves the caller in place."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_enter, namespace).result()
        return thread.submit(action).result()


def _sysctl(namespace: str, key: str, value: int) -> None:
    _inside(namespace, lambda: Path("/proc/sys/net", key).write_text(str(value)))


def _open_tun(name: str) -> int:
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    # With offloads, one read carries several segments, so the delay line takes little CPU from what it measures.
    fcntl.ioctl(tun, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tun


@dataclass(frozen=True)
class Host:
    namespace: str
    ip: str
    public_ip: str  # what other hosts see: `ip`, or the router's address for a host behind NAT
    uplinks: tuple[tuple[str, str], ...]  # (namespace, device) at both ends of the link to the hub

    def command(self, argv: Sequence[str | os.PathLike[str]]) -> list[str]:
        """`argv`, run on this host. `ip` execs it, so the child's pid is the program's own."""
        return ["ip", "netns", "exec", self.namespace, *(os.fspath(word) for word in argv)]

    def enter(self) -> None:
        """Move the calling thread, and all that it starts later, to this host. Call it first in a forked child."""
        _enter(self.namespace)

    def call(self, action: Callable[[], T]) -> T:
        """What `action` returns on this host. A socket that it makes stays there."""
        return _inside(self.namespace, action)

    def bytes_sent(self) -> int:
        """Bytes that have left this host, not counting its loopback."""
        return json.loads(_run(f"ip -n {self.namespace} -s -j link show eth0"))[0]["stats64"]["tx"]["bytes"]

    def shape(self, mbit: float, down: float | None = None) -> None:
        """Limit the link to `mbit`, each way unless `down` is given, with 100 ms of queue. Connections stay up."""
        for (namespace, device), rate in zip(self.uplinks, (mbit, down or mbit), strict=True):
            burst = max(BATCH_BYTES + 2048, int(rate * 250))  # 2 ms of traffic, and one batch with its headers
            _run(f"tc -n {namespace} qdisc replace dev {device} root tbf rate {rate}mbit burst {burst} latency 100ms")


class Lab:
    """Makes hosts. On exit it kills what still runs on them and deletes them."""

    def __init__(self) -> None:
        self._prefix = f"lab-{os.getpid()}-{secrets.token_hex(3)}"
        self._cleanup = ExitStack()
        self._links = 0

    @staticmethod
    @functools.cache
    def unavailable() -> str | None:
        """Why no lab can be made here, or None if one can."""
        if sys.platform != "linux" or os.geteuid() != 0:
            return "network namespaces need root on Linux"
        for tool, package in (("ip", "iproute2"), ("tc", "iproute2"), ("nft", "nftables")):
            if not shutil.which(tool):
                return f"`{tool}` is missing: install {package}"
        try:  # root in a container often lacks the capability, and a small kernel the modules
            with Lab() as lab:
                lab.nat_host()
                lab.public_host(mbit=1, delay_ms=1)
        except (OSError, RuntimeError) as error:
            return f"cannot build a network of namespaces: {error}"
        return None

    def __enter__(self) -> "Lab":
        with ExitStack() as on_failure:
            on_failure.callback(self._cleanup.close)
            self._hub = self._namespace("hub", forwards=True)
            _nft(self._hub, HUB_RULES)
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def public_host(self, mbit: float | None = None, delay_ms: float = 0) -> Host:
        """A host that anyone can dial. Packets in and out each wait `delay_ms`: two hosts with 25 are 100 ms apart."""
        host = self._attach(delay_ms, forwards=False)
        if mbit is not None:
            host.shape(mbit)
        return host

    def nat_host(self, ports: str = "kept", delay_ms: float = 0) -> Host:
        """A host behind its own masquerading router, which drops packets that nobody inside asked for."""
        router = self._attach(delay_ms, forwards=True)
        _nft(router.namespace, NAT_RULES % PORT_RULES[ports])
        namespace = self._namespace(f"{self._links}-lan", forwards=False)
        _run(f"ip -n {namespace} link add eth0 type veth peer name lan netns {router.namespace}")
        ip = self._address(namespace, router.namespace, "lan", f"192.168.{self._links}")
        return Host(namespace, ip, router.ip, router.uplinks)

    def partition(self, a: Sequence[Host], b: Sequence[Host]) -> None:
        """Silently drop every packet between the two groups. Hosts in neither still reach both."""
        left, right = ("{" + ", ".join(host.public_ip for host in group) + "}" for group in (a, b))
        rule = "add rule ip hub partition ip saddr {} ip daddr {} drop\n"
        _nft(self._hub, rule.format(left, right) + rule.format(right, left))

    def heal(self) -> None:
        _nft(self._hub, "flush chain ip hub partition")

    def _namespace(self, suffix: str, forwards: bool) -> str:
        name = f"{self._prefix}-{suffix}"
        _run(f"ip netns add {name}")
        self._cleanup.callback(self._delete, name)
        _run(f"ip -n {name} link set lo up")
        _sysctl(name, "ipv4/ip_forward", int(forwards))
        return name

    @staticmethod
    def _delete(namespace: str) -> None:
        for pid in {*map(int, _run(f"ip netns pids {namespace}").split())} - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        _run(f"ip netns delete {namespace}")

    def _attach(self, delay_ms: float, forwards: bool) -> Host:
        self._links += 1
        namespace, port = self._namespace(str(self._links), forwards), f"port{self._links}"
        if delay_ms:
            self._delayed_link(namespace, port, delay_ms)
        else:
            _run(f"ip -n {namespace} link add eth0 type veth peer name {port} netns {self._hub}")
        # libp2p relays only from public addresses, and the documentation ranges do not count. Nothing leaves the lab.
        ip = self._address(namespace, self._hub, port, f"11.{self._links}.0")
        return Host(namespace, ip, ip, ((namespace, "eth0"), (self._hub, port)))

    @staticmethod
    def _address(namespace: str, gateway: str, port: str, subnet: str) -> str:
        for side, device, last in ((gateway, port, 1), (namespace, "eth0", 2)):
            _run(f"ip -n {side} -batch -", f"addr add {subnet}.{last}/24 dev {device}\nlink set {device} up\n")
        _run(f"ip -n {namespace} route add default via {subnet}.1")
        return f"{subnet}.2"

    def _delayed_link(self, namespace: str, port: str, delay_ms: float) -> None:
        """Join two tun devices by a process that holds each packet back, as not every kernel has netem."""
        with ExitStack() as opened:
            ends = []
            for side, device in ((namespace, "eth0"), (self._hub, port)):
                ends.append(_inside(side, functools.partial(_open_tun, device)))
                opened.callback(os.close, ends[-1])
                _run(f"ip -n {side} link set {device} gso_max_size {BATCH_BYTES} txqueuelen 4096")
            argv = [sys.executable, "-I", __file__, *map(str, ends), str(delay_ms / 1000)]
            line = subprocess.Popen(argv, pass_fds=ends, stdin=subprocess.PIPE, start_new_session=True)
        self._cleanup.enter_context(line)
        self._cleanup.callback(line.kill)
        _sysctl(namespace, "ipv4/tcp_min_tso_segs", 8)
        # TCP would otherwise start from what it learnt in an earlier measurement.
        _sysctl(namespace, "ipv4/tcp_no_metrics_save", 1)


def _delay_line(left: int, right: int, delay: float) -> None:
    """Pass packets between two tun devices, each `delay` seconds late, until the lab closes our stdin."""
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, -10)  # a wire is not slower when the cores are busy
    other = {left: right, right: left}
    waiting: deque[tuple[float, int, bytes]] = deque()
    poll = select.poll()
    for source in (0, left, right):
        poll.register(source, select.POLLIN)
    while True:
        # poll rounds up to a millisecond, which batches the wake-ups.
        for source, _ in poll.poll(max(0, waiting[0][0] - time.monotonic()) * 1000 if waiting else None):
            if source == 0:
                return
            waiting.append((time.monotonic() + delay, other[source], os.read(source, 1 << 17)))
        while waiting and waiting[0][0] <= time.monotonic():
            _, target, packet = waiting.popleft()
            with suppress(OSError):  # the far end is not up yet
                os.write(target, packet)


if __name__ == "__main__":
    _delay_line(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))

import socket
from contextlib import ExitStack

import pytest

from swarm_node.errors import BadData, UserError
from swarm_node.net.address import JoinAddress, best_first, check_multiaddrs, claim_port
from swarm_node.net.wire import parse
from swarm_node.roster.heartbeat import Heartbeat

PEER = "QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"
HOST = "/ip4/127.0.0.1/tcp/31337"
ADDR = f"{HOST}/p2p/{PEER}"


@pytest.mark.parametrize("form", ["{}", " {}\r\n", "'{}'", '"{}"', "\ufeff{}\n", "{},", "`{}`", "“{}”", "{}/", "<{}>"])
def test_what_copying_adds_is_ignored(form):
    assert JoinAddress.parse(form.format(ADDR)) == JoinAddress({PEER: [HOST]})


@pytest.mark.parametrize("separator", [",", " ", ", ", "\n"])
def test_several_addresses_and_a_run_survive_printing(separator):
    hosts = [HOST, "/ip6/::1/tcp/1", "/dns4/localhost/tcp/2", f"{ADDR}/p2p-circuit"]
    address = JoinAddress.parse(separator.join([*(f"{host}/p2p/{PEER}" for host in hosts), f"/run/{'a' * 32}"]))
    assert address == JoinAddress({PEER: hosts}, "a" * 32) == JoinAddress.parse(str(address))


@pytest.mark.parametrize(
    "text",
    [
        "",
        HOST,
        ADDR[:-5],
        "localhost:31337",
        f"/run/{'a' * 32}",
        f"{ADDR},junk",
        f"/unix/x/p2p/{PEER}",
        ADDR.replace("127", "999"),
        ADDR.replace("31337", "99999"),
        "\x1b[2J" + "/ip4" * 100_000,
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_anything_else_is_explained_briefly(text):
    with pytest.raises(UserError, match="not a join address") as caught:
        JoinAddress.parse(text)
    assert len(str(caught.value)) < 600 and "\x1b" not in str(caught.value)


@pytest.mark.parametrize(
    "address", ["/unix/x", "/ip4/999.0.0.1/tcp/1", "/ip4/name/tcp/1", "/ip6/x/tcp/1", f"{HOST}\n", f"{HOST}/unix/x"]
)
def test_a_peer_can_name_only_sound_network_addresses(address):
    with pytest.raises(BadData):
        parse(Heartbeat, {"addresses": [address]})
    assert best_first([address, HOST]) == [HOST]


def test_names_come_before_private_addresses_and_loopback():
    ordered = ["/dns4/example.org/tcp/1", "/ip4/192.168.0.2/tcp/1", HOST]
    assert best_first(ordered[::-1] * 2) == ordered


@pytest.mark.parametrize(("address", "flag"), [("0.0.0.0:1", "--listen"), ("/ip4/127.0.0.1/tcp/0", "--announce")])
def test_a_wrong_flag_is_named(address, flag):
    with pytest.raises(UserError, match=flag):
        check_multiaddrs([address], flag)


def test_a_taken_port_is_refused_if_asked_for_and_avoided_if_only_remembered():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken, ExitStack() as held:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f"port {port}"):
            claim_port(held, f"/ip4/127.0.0.1/tcp/{port}")
        assert int(claim_port(held, "/ip4/127.0.0.1/tcp/0", port).rsplit("/", 1)[1]) not in (0, port)


def test_nodes_that_start_together_get_different_ports():
    with ExitStack() as held:  # were they let go, about nine pairs of these would be alike
        assert len({claim_port(held, "/ip4/127.0.0.1/tcp/0") for _ in range(500)}) == 500

"""Whatever happens between two peers, a receiver gets the bytes that were encoded, or an error."""

import random

import pytest

from swarm_node.codecs.tensors import axes_size
from swarm_node.errors import BadData
from swarm_node.net.rpc import Caller, CallFailed
from swarm_node.net.wire import Message
from swarm_node.pipeline.axes_exchange import AxesExchange
from swarm_node.pipeline.messages import Outcome

SHAPE = (1, 4, 16)
SIZE = axes_size("uint2", SHAPE)


class Node:
    def __init__(self, name, nodes):
        self.name, self.nodes, self.fetches = name, nodes, 0
        nodes[name] = self
        self.exchange = AxesExchange(SHAPE, self)

    def serve(self, method, handler, max_payload=0):
        self.handler = handler

    async def call(self, peer, method, request, seconds, max_payload=0):
        self.fetches += 1
        return await self.nodes[peer].handler(Caller(self.name), request)


def tensor(axes, rest=b"codes"):
    return Outcome(status="done", payload=bytes([axes]) * SIZE + rest)


async def test_each_receiver_is_sent_the_axes_once():
    nodes = {}
    sender, *receivers = (Node(name, nodes) for name in "abc")
    for receiver in receivers:
        sent = [sender.exchange.shorten("uint2", tensor(1), receiver.name) for _ in range(3)]
        assert [len(message.payload) for message in sent] == [SIZE + 5, 5, 5]
        assert [await receiver.exchange.restore("uint2", message, "a", 1) for message in sent] == [tensor(1)] * 3
        assert receiver.fetches == 0


@pytest.mark.parametrize("seed", range(5))
async def test_losses_reordering_and_restarts_never_give_the_wrong_axes(seed):
    rng, nodes, under_way, arrived, failed = random.Random(seed), {}, [], 0, 0
    for name in "abc":
        Node(name, nodes)
    axes = {name: 80 * index for index, name in enumerate(nodes)}
    for _ in range(1000):
        source, target = rng.sample(sorted(nodes), 2)
        axes[source] = (axes[source] + (rng.random() < 0.1)) % 256
        whole = tensor(axes[source], rng.randbytes(8))
        under_way.append((nodes[source], target, whole, nodes[source].exchange.shorten("uint2", whole, target)))
        if rng.random() < 0.03:
            Node(rng.choice("abc"), nodes)
        if len(under_way) < 8:
            continue
        sender, target, whole, sent = under_way.pop(rng.randrange(8))
        if rng.random() < 0.1:
            continue
        try:
            assert await nodes[target].exchange.restore("uint2", sent, sender.name, 1) == whole
            arrived += 1
        except CallFailed:
            assert nodes[sender.name] is not sender, "only a sender that has restarted may have lost them"
            failed += 1
    assert arrived > 20 * failed


async def test_axes_that_do_not_match_their_digest_are_refused():
    nodes = {}
    sender, receiver = Node("a", nodes), Node("b", nodes)
    _, short = (sender.exchange.shorten("uint2", tensor(1), "b") for _ in range(2))

    async def others(caller, request):
        return Message(payload=bytes(SIZE))

    sender.handler = others
    with pytest.raises(BadData, match="do not match"):
        await receiver.exchange.restore("uint2", short, "a", 1)


async def test_a_codec_without_axes_is_left_alone():
    exchange, whole = Node("a", {}).exchange, tensor(1)
    for _ in range(2):
        assert await exchange.restore("uint8", exchange.shorten("uint8", whole, "b"), "b", 1) is whole

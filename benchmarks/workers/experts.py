"""hivemind's expert server for one stage of two, or the trainer that calls both: the data path of SWARM."""

import itertools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from hivemind import DHT, ModuleBackend, Server
from hivemind.moe.server.dht_handler import get_experts
from hivemind.proto.runtime_pb2 import CompressionType
from hivemind.utils.tensor_descr import BatchTensorDescriptor
from torch import Tensor, nn

from benchmarks.workers import llama, protocol
from benchmarks.workload import Workload

UIDS = ["stage.0", "stage.1"]
LOSS_SCALE = 1024.0  # gradients travel in fp16, where they would be subnormal


class Tail(llama.Stage):
    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        """The loss, so that logits need not travel. An expert's outputs have one row for each input row."""
        return llama.cross_entropy(super().forward(inputs), labels).repeat(len(labels), 1)


class AccumulatingBackend(ModuleBackend):
    """Steps as often as the other sides do; the stock backend steps after every microbatch."""

    def __init__(self, name: str, module: nn.Module, microbatches: int, **options: Any) -> None:
        super().__init__(name, module, **options)
        self._step, self._microbatches, self._seen = llama.optimizer_step(module), microbatches, itertools.count(1)

    def on_backward(self, batch_size: int) -> None:
        if next(self._seen) % self._microbatches == 0:
            self._step()


def start_server(dht: DHT, workload: Workload, index: int) -> None:
    tokens = BatchTensorDescriptor(workload.sequence_length, dtype=torch.int64)
    # The smallest codec that works without further packages.
    hidden = BatchTensorDescriptor(workload.sequence_length, workload.width, compression=CompressionType.FLOAT16)
    backend = AccumulatingBackend(
        UIDS[index],
        (Tail if index else llama.Stage)(workload, index, 2),
        workload.microbatches_per_step,
        args_schema=(hidden, tokens) if index else (tokens,),
        outputs_schema=BatchTensorDescriptor(1) if index else hidden,
        max_batch_size=workload.microbatch_size,
    )
    Server(dht, {UIDS[index]: backend}, device=torch.device(workload.device), start=True)


def trainer(dht: DHT, workload: Workload, in_flight: int) -> Callable[[int], float]:
    deadline = time.monotonic() + 60
    while None in (experts := get_experts(dht, UIDS)):
        if time.monotonic() > deadline:
            raise TimeoutError("the servers did not announce their experts")
        time.sleep(0.5)
    head, tail = experts

    def microbatch(_: int) -> float:
        inputs, labels = llama.batch(workload, workload.microbatch_size)
        (tail(head(inputs), labels).mean() * LOSS_SCALE).backward()
        return time.perf_counter()

    def time_steps(steps: int) -> float:
        """The pipe is full at both ends of the timed part: filling and draining it are left out."""
        timed = steps * workload.microbatches_per_step
        with ThreadPoolExecutor(in_flight) as threads:
            finished = sorted(threads.map(microbatch, range(timed + 2 * in_flight)))
        # Microbatches finish in bursts, so average over every phase of one.
        return sum(finished[first + timed] - finished[first] for first in range(in_flight)) / in_flight

    return time_steps


def main() -> None:
    workload, settings = protocol.setup()
    listen = [f"/ip4/{settings['ip']}/tcp/0"]
    dht = DHT(settings["peers"], host_maddrs=listen, nat_port_map=False, use_relay=False, start=True)
    if "stage" in settings:
        start_server(dht, workload, settings["stage"])
        protocol.send([str(address) for address in dht.get_visible_maddrs()])
        sys.stdin.read()
    else:
        protocol.serve(trainer(dht, workload, settings["in_flight"]))


if __name__ == "__main__":
    main()

"""One rank of two in `torch.distributed.pipelining`: the 1F1B schedule over gloo."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from benchmarks.workers import llama, protocol


def main() -> None:
    workload, settings = protocol.setup()
    rank = settings["rank"]
    os.environ["GLOO_SOCKET_IFNAME"] = settings["interface"]
    # A file for the rendezvous, because the TCP store listens on every interface.
    dist.init_process_group("gloo", f"file://{settings['store']}", timedelta(minutes=5), world_size=2, rank=rank)

    module = llama.Stage(workload, rank, 2)
    if rank == 0:  # half the bytes, in both directions, for one cast
        module.register_forward_hook(lambda _module, _inputs, hidden: hidden.bfloat16())
    stage = PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, workload.microbatches_per_step, loss_fn=llama.cross_entropy)
    step = llama.optimizer_step(module)

    def time_steps(steps: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            inputs, labels = llama.batch(workload, workload.microbatch_size * workload.microbatches_per_step)
            if rank == 0:
                schedule.step(inputs)
            else:
                schedule.step(target=labels, return_outputs=False)
            step()
        return time.perf_counter() - start

    protocol.serve(time_steps)


if __name__ == "__main__":
    main()

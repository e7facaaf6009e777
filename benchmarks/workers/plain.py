"""A plain PyTorch loop over the whole model, with gradient accumulation."""

from benchmarks.workers import llama, protocol


def main() -> None:
    workload, _ = protocol.setup()
    model = llama.Stage(workload).to(workload.device)
    step = llama.optimizer_step(model)

    def time_steps(steps: int) -> float:
        start = llama.clock(workload.device)
        for _ in range(steps):
            for _ in range(workload.microbatches_per_step):
                inputs, labels = llama.batch(workload, workload.microbatch_size, workload.device)
                (llama.cross_entropy(model(inputs), labels) / workload.microbatches_per_step).backward()
            step()
        return llama.clock(workload.device) - start

    protocol.serve(time_steps)


if __name__ == "__main__":
    main()

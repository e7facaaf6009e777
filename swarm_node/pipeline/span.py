"""The forward and backward passes of the stages that a peer hosts. Everything here runs on the compute thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swarm_node.codecs import tensors
from swarm_node.config.run import Run
from swarm_node.config.schema import Precision
from swarm_node.replica.replica import Replica, Version

_FP16_SCALE = 2.0**14
_GROW_SCALE_AFTER = 500

# Token ids for the first stage, and encoded activations for any other.
Inputs = np.ndarray | memoryview


@dataclass
class Flight:
    """A microbatch between its forward and its backward."""

    pins: list[tuple[Replica, Version]]
    inputs: Tensor | None
    outputs: Tensor | None


class Span:
    """Tensors that it returns are on the host, and are filled once the job's time has been taken."""

    def __init__(self, run: Run, lo: int, replicas: list[Replica], device: torch.device, precision: Precision) -> None:
        self.lo, self.hi = lo, lo + len(replicas)
        self.replicas = replicas
        self.ends_model = self.hi == len(run.model.stages)
        self.shape = (run.config.training.microbatch_size, run.config.data.sequence_length, run.model.width)
        self.swarm_tokens = 0
        self._codecs = run.config.compression
        self._tokens = run.config.microbatch_tokens
        self._device = device
        # Gradients travel unscaled, so each peer chooses its precision and its scale alone.
        self._scaled = precision == "fp16"
        self._scale = _FP16_SCALE if self._scaled else 1.0
        self._calm_steps = 0

    def _upload(self, array: np.ndarray) -> Tensor:
        if self._device.type == "cpu":
            return torch.from_numpy(array.copy())
        staged = torch.empty(
            array.shape, dtype=torch.int64 if array.dtype == np.int64 else torch.uint8, pin_memory=True
        )
        staged.numpy()[...] = array
        return staged.to(self._device, non_blocking=True)

    def _download(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", non_blocking=True)

    def _decode(self, codec: str, data: memoryview) -> Tensor:
        return tensors.decode(codec, self._upload(np.frombuffer(data, np.uint8)), self.shape)

    def _start(self, entry: int, inputs: Inputs, targets: np.ndarray, train: bool) -> Flight:
        flight = Flight([], None, None)
        with self._abandoning(flight), torch.set_grad_enabled(train):
            if isinstance(inputs, np.ndarray):
                hidden = self._upload(inputs)
            else:
                hidden = flight.inputs = self._decode(self._codecs.activations, inputs).requires_grad_(train)
            labels = self._upload(targets) if self.ends_model else None
            for replica in self.replicas[entry - self.lo :]:
                flight.pins.append((replica, replica.pin()))
                if not train:
                    replica.stage.train(False)
                try:
                    hidden = replica.stage(hidden, labels)
                finally:
                    if not train:
                        replica.stage.train()
            flight.outputs = hidden
        return flight

    @contextmanager
    def _abandoning(self, flight: Flight) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abandon(flight)
            raise

    def abandon(self, flight: Flight) -> None:
        for replica, version in flight.pins:
            replica.unpin(version)
        flight.pins, flight.inputs, flight.outputs = [], None, None

    def forward(self, entry: int, inputs: Inputs, targets: np.ndarray, train: bool) -> tuple[Flight, Tensor]:
        """For a span that does not end the model: the encoded activations."""
        flight = self._start(entry, inputs, targets, train)
        assert flight.outputs is not None
        with self._abandoning(flight):
            return flight, self._download(tensors.encode(self._codecs.activations, flight.outputs))

    def backward(self, flight: Flight, gradient: memoryview) -> Tensor | None:
        """The encoded gradient of the inputs, unless they were tokens."""
        with self._abandoning(flight):
            decoded = self._decode(self._codecs.gradients, gradient)
        return self._finish(flight, decoded.mul_(self._scale) if self._scaled else decoded)

    def to_the_end(self, entry: int, inputs: Inputs, targets: np.ndarray, train: bool) -> tuple[Tensor, Tensor | None]:
        """For a span that ends the model: the loss, and as `backward`."""
        flight = self._start(entry, inputs, targets, train)
        assert flight.outputs is not None
        loss = self._download(flight.outputs)
        if not train:
            self.abandon(flight)
            return loss, None
        return loss, self._finish(flight, torch.full((), self._scale, device=self._device))

    def _finish(self, flight: Flight, gradient: Tensor) -> Tensor | None:
        assert flight.outputs is not None
        try:
            for replica, version in flight.pins:
                replica.activate(version)
                replica.expect_gradients(self._scale)
            flight.outputs.backward(gradient)
            for replica, _ in flight.pins:
                replica.count_backward(self._tokens)
            if flight.inputs is None or flight.inputs.grad is None:
                return None
            unscaled = flight.inputs.grad.div_(self._scale) if self._scaled else flight.inputs.grad
            return self._download(tensors.encode(self._codecs.gradients, unscaled))
        except BaseException:
            for replica, _ in flight.pins:
                replica.drop_gradients()  # they hold part of a microbatch
            raise
        finally:
            self.abandon(flight)

    def step(self) -> None:
        if self._scaled:
            self._adapt_scale()
        for replica in self.replicas:
            replica.step_if_due(self.swarm_tokens)

    def _adapt_scale(self) -> None:
        # The verdict on the step before, which the device has long finished.
        verdicts = [bool(replica.overflowed) for replica in self.replicas if replica.overflowed is not None]
        for replica in self.replicas:
            replica.overflowed = None
        if any(verdicts):
            self._scale, self._calm_steps = max(self._scale / 4, 2.0**-4), 0
        elif verdicts:
            self._calm_steps += 1
            if self._calm_steps % _GROW_SCALE_AFTER == 0:
                self._scale = min(self._scale * 2, 2.0**24)

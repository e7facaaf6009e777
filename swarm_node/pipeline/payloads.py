"""The bytes behind a microbatch's header and behind its reply's, and the checks that they must pass."""

import numpy as np

from swarm_node.codecs import tensors
from swarm_node.config.run import Run
from swarm_node.data.marks import counted, unmarked
from swarm_node.errors import BadData

# Far above what training gives (the largest activations seen in real models are near 1e6), and far below overflow.
MAX_ACTIVATION = 1e10
MAX_GRADIENT = 1e7

Bytes = bytes | memoryview


class Payloads:
    """A request is activations and labels. A reply is their gradient, and in a reversible run the activations again."""

    def __init__(self, run: Run) -> None:
        codecs = run.config.compression
        self._shape = run.boundary_shape
        self._vocab_size = run.model.vocab_size
        self._label_type = np.dtype(f"<u{run.data.token_bytes}")
        self._activations = codecs.activations
        self._activation_bytes = tensors.encoded_size(codecs.activations, self._shape)
        self._reply = [(codecs.gradients, MAX_GRADIENT)]
        if run.model.reversible:
            self._reply.append((codecs.returned_activations, MAX_ACTIVATION))
        self.request_bytes = self._activation_bytes + run.config.microbatch_tokens * self._label_type.itemsize
        self.reply_bytes = sum(tensors.encoded_size(codec, self._shape) for codec, _ in self._reply)

    def request(self, activations: memoryview, targets: np.ndarray) -> bytes:
        self._check(self._activations, activations, MAX_ACTIVATION)
        return b"".join((activations, targets.astype(self._label_type).tobytes()))

    def read_request(self, payload: Bytes) -> tuple[memoryview, np.ndarray]:
        if len(payload) != self.request_bytes:
            raise BadData("a microbatch of the wrong size")
        activations, labels = memoryview(payload)[: self._activation_bytes], payload[self._activation_bytes :]
        targets = np.frombuffer(labels, self._label_type).astype(np.int64).reshape(self._shape[:2])
        if unmarked(targets).max() >= self._vocab_size:
            raise BadData("a label outside the vocabulary")
        if not counted(targets):
            raise BadData("a microbatch in which no label counts")
        self._check(self._activations, activations, MAX_ACTIVATION)
        return activations, targets

    def reply_parts(self, payload: Bytes) -> list[memoryview]:
        cut = tensors.encoded_size(self._reply[0][0], self._shape) if len(self._reply) > 1 else len(payload)
        return [memoryview(payload)[:cut], memoryview(payload)[cut:]][: len(self._reply)]

    def check_reply(self, payload: Bytes) -> None:
        for part, (codec, limit) in zip(self.reply_parts(payload), self._reply, strict=True):
            self._check(codec, part, limit)

    def _check(self, codec: str, data: Bytes, limit: float) -> None:
        if tensors.check(codec, data, self._shape) > limit:
            raise BadData("absurdly large values")

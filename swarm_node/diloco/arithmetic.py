"""The outer step's sums. They stream through a stage piece by piece, and give the same bytes on every processor."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from swarm_node.blobs import Blob
from swarm_node.codecs import deltas
from swarm_node.config.run import Run
from swarm_node.errors import BadData
from swarm_node.store.blob_store import BlobStore
from swarm_node.store.state import PIECE, State, pieces, state_sizes, write_state

_NORM_SLACK = 2.0
_OPPOSED_COSINE = -0.02


class BadContribution(BadData):
    def __init__(self, peer: str) -> None:
        super().__init__("a delta that does not decode to finite numbers")
        self.peer = peer


class BadSlice(BadData):
    def __init__(self, index: int) -> None:
        super().__init__("a slice that does not decode to finite numbers")
        self.index = index


class Arithmetic:
    """For one stage. A delta is `commit - weights`, so it points the way that a gradient does."""

    def __init__(self, run: Run, stage: int, blobs: BlobStore) -> None:
        self.size = run.model.stages[stage].size
        self.pieces = pieces(self.size)
        self._blobs = blobs
        self._codec = run.config.compression.deltas
        self._config = run.config.diloco
        self._step_tokens = run.config.microbatch_tokens * run.config.training.microbatches_per_step
        self._stride = deltas.encoded_size(self._codec, PIECE)
        self._leftover: tuple[range, np.ndarray] | None = None

    def state(self, blob: Blob) -> State:
        return State(self._blobs, blob, self.size)

    def is_state(self, blob: Blob) -> bool:
        return blob.size in state_sizes(self.size)

    def share(self, index: int, count: int) -> range:
        """The pieces of one slice out of `count`."""
        return range(len(self.pieces) * index // count, len(self.pieces) * (index + 1) // count)

    def byte_range(self, share: range) -> tuple[int, int]:
        last = deltas.encoded_size(self._codec, self._length(share[-1]))
        return share[0] * self._stride, share[-1] * self._stride + last

    def encoded_size(self, index: int = 0, count: int = 1) -> int:
        start, stop = self.byte_range(self.share(index, count))
        return stop - start

    def _length(self, piece: int) -> int:
        return self.pieces[piece].stop - self.pieces[piece].start

    def _decode(self, slices: Sequence[Blob]) -> Iterator[tuple[slice, np.ndarray]]:
        for index, blob in enumerate(slices):
            for position, piece in enumerate(self.share(index, len(slices))):
                size = deltas.encoded_size(self._codec, self._length(piece))
                data = self._blobs.read(blob, position * self._stride, size)
                try:
                    delta = deltas.decode(self._codec, data, self._length(piece))
                except BadData as error:
                    raise BadSlice(index) from error
                yield self.pieces[piece], delta

    def write_offer(self, parent: Blob, snapshot: np.ndarray, residual: np.ndarray) -> Blob:
        state = self.state(parent)
        wanted = (state.weights(piece) - snapshot[piece] + residual[piece] for piece in self.pieces)
        return self._blobs.write(deltas.encode(self._codec, delta) for delta in wanted)

    def advance_residual(self, parent: Blob, snapshot: np.ndarray, residual: np.ndarray, offer: Blob) -> None:
        """Keep what quantisation took from an offer that was committed, to be sent with the next."""
        state = self.state(parent)
        for piece, sent in self._decode([offer]):
            residual[piece] += state.weights(piece) - snapshot[piece] - sent

    def reduce(
        self, share: range, encoded: Mapping[str, bytes | bytearray], tokens: Mapping[str, int]
    ) -> tuple[Blob, list[str], np.ndarray]:
        """One slice's weighted mean, the peers who were flagged, and what quantising the mean took from it."""

        def decoded(position: int) -> np.ndarray:
            length = self._length(share[position])
            start = position * self._stride
            stop = start + deltas.encoded_size(self._codec, length)
            rows = np.empty((len(encoded), length), np.float32)
            for row, (peer, data) in zip(rows, encoded.items(), strict=True):
                try:
                    row[:] = deltas.decode(self._codec, bytes(data[start:stop]), length)
                except BadData as error:
                    raise BadContribution(peer) from error
            return rows

        gram = np.zeros((len(encoded), len(encoded)))
        for position in range(len(share)):
            rows = decoded(position).astype(np.float64)
            gram += np.einsum("ik,jk->ij", rows, rows)
        counts = np.array([tokens[peer] for peer in encoded], np.float64)
        weights, suspect = screen(gram, counts, self._config.aggregate == "robust", self._step_tokens)
        leftover = np.zeros(len(share) * PIECE, np.float32)
        if self._leftover and self._leftover[0] == share:
            leftover += self._leftover[1]

        def means() -> Iterator[bytes]:
            for position in range(len(share)):
                rows = decoded(position)
                owed = leftover[position * PIECE :][: rows.shape[1]]
                owed += np.einsum("i,ik->k", weights.astype(np.float32), rows)
                data = deltas.encode(self._codec, owed)
                owed -= deltas.decode(self._codec, data, len(owed))
                yield data

        flagged = [peer for peer, bad in zip(encoded, suspect, strict=True) if bad]
        return self._blobs.write(means()), flagged, leftover

    def owe(self, share: range, leftover: np.ndarray) -> None:
        """Add this to the same slice next time, now that the mean that it was taken from is committed."""
        self._leftover = share, leftover

    def apply(self, parent: Blob, slices: Sequence[Blob]) -> Blob:
        """One step of Nesterov momentum. Each multiply and add is its own operation: fused ones round differently."""
        if not slices:
            return parent
        state = self.state(parent)
        lr, decay = np.float32(self._config.outer_lr), np.float32(self._config.outer_momentum)

        def weights() -> Iterator[np.ndarray]:
            for piece, delta in self._decode(slices):
                with np.errstate(over="ignore", invalid="ignore"):
                    result = state.weights(piece) - lr * (delta + decay * (decay * state.momentum(piece) + delta))
                if not np.isfinite(result).all():
                    raise BadData("the outer step overflowed")
                yield result

        momentum = (decay * state.momentum(piece) + delta for piece, delta in self._decode(slices))
        return write_state(self._blobs, self.size, weights(), momentum)

    def is_finite(self, blob: Blob) -> bool:
        state = self.state(blob)
        return all(np.isfinite(state.weights(p)).all() and np.isfinite(state.momentum(p)).all() for p in self.pieces)


def screen(gram: np.ndarray, tokens: np.ndarray, robust: bool, step_tokens: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The weight of each delta in the mean, and which are suspect, from their dot products and tokens.

    A delta is clipped to the group's median norm once it is over twice that, with allowance for more tokens.
    With three or more, `robust` leaves out a minority that points against the others. A replica with fewer than
    `step_tokens` has sent only its residual, which is no measure for the others.
    """
    norms = np.sqrt(np.diag(gram))
    moved = (norms > 0) & (tokens >= step_tokens)
    if not moved.any():
        moved = norms > 0
    if not moved.any():
        return tokens / tokens.sum(), np.zeros(len(norms), bool)
    middle = statistics.median_low(norms[moved])
    allowance = middle * np.maximum(1, tokens / statistics.median_low(tokens[moved]))
    # Of two deltas neither is the median, so only an absurd one is cut.
    clipped = norms > allowance * (_NORM_SLACK if moved.sum() > 2 else 10 * _NORM_SLACK)
    scale = np.where(clipped, allowance / np.maximum(norms, allowance), 1)
    opposed = np.zeros(len(norms), bool)
    if robust and moved.sum() > 2:
        safe = np.where(moved, norms, np.inf)
        cosines = gram / safe[:, None] / safe[None, :]
        agreement = np.array([np.median(np.delete(row, index)) for index, row in enumerate(cosines)])
        worst = np.argsort(cosines.sum(1), kind="stable")[: (moved.sum() - 1) // 2]
        opposed[worst] = agreement[worst] < _OPPOSED_COSINE
    kept = np.where(opposed, 0, tokens)
    return kept * scale / kept.sum(), opposed | (norms > 10 * allowance)

"""The outer step's sums. They stream through a stage piece by piece, and give the same bytes on every processor."""

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from swarm_node.blobs import Blob
from swarm_node.codecs import deltas
from swarm_node.config.run import Run
from swarm_node.config.schema import DeltaCodec
from swarm_node.diloco.messages import Part
from swarm_node.diloco.rates import outer_rates
from swarm_node.diloco.tally import DeltaTally
from swarm_node.errors import BadData
from swarm_node.store.blob_store import BlobStore
from swarm_node.store.deltas import Delta
from swarm_node.store.scratch import Extent, Scratch
from swarm_node.store.state import PIECE, State, pieces, state_sizes, write_state

_NORM_SLACK = 2.0
_OPPOSED_COSINE = -0.02

Reader = Callable[[int, int], bytes]  # of one range of an encoded delta, by offset and size
Leftover = dict[int, Extent]  # what quantisation took from a mean, by piece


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

    def __init__(self, run: Run, stage: int, blobs: BlobStore, codec: DeltaCodec | None = None) -> None:
        self.size = run.model.stages[stage].size
        self.pieces = pieces(self.size)
        self.codec = codec or run.config.compression.deltas
        self.tally = DeltaTally()  # of the delta that was written last
        self._blobs = blobs
        self._run = run
        self._config = run.config.diloco
        self._step_tokens = run.config.microbatch_tokens * run.config.training.microbatches_per_step
        self._stride = deltas.encoded_size(self.codec, PIECE)
        self._stage = stage
        self._shards = len(run.data.train)

    def coded(self, codec: DeltaCodec | None) -> "Arithmetic":
        """For a delta that was sealed under another amendment."""
        return self if codec in (None, self.codec) else Arithmetic(self._run, self._stage, self._blobs, codec)

    def state(self, blob: Blob) -> State:
        return State(self._blobs, blob, self.size)

    def is_state(self, blob: Blob) -> bool:
        return blob.size in state_sizes(self.size)

    def share(self, index: int, count: int) -> range:
        """The pieces of one slice out of `count`."""
        return range(len(self.pieces) * index // count, len(self.pieces) * (index + 1) // count)

    def byte_range(self, share: range) -> tuple[int, int]:
        last = deltas.encoded_size(self.codec, self._length(share[-1]))
        return share[0] * self._stride, share[-1] * self._stride + last

    def encoded_size(self, index: int = 0, count: int = 1) -> int:
        start, stop = self.byte_range(self.share(index, count))
        return stop - start

    def _length(self, piece: int) -> int:
        return self.pieces[piece].stop - self.pieces[piece].start

    def _decode(self, slices: Sequence[Blob]) -> Iterator[tuple[slice, np.ndarray]]:
        for index, blob in enumerate(slices):
            for position, piece in enumerate(self.share(index, len(slices))):
                size = deltas.encoded_size(self.codec, self._length(piece))
                data = self._blobs.read(blob, position * self._stride, size)
                try:
                    delta = deltas.decode(self.codec, data, self._length(piece))
                except BadData as error:
                    raise BadSlice(index) from error
                yield self.pieces[piece], delta

    def _base(self, state: Blob, sealed: Sequence[Blob]) -> Iterator[tuple[slice, np.ndarray]]:
        """A state's weights, less the deltas that a replica has sealed on it."""
        weights, parts = self.state(state).weights, [self._decode([blob]) for blob in sealed]
        for piece in self.pieces:
            yield piece, weights(piece) - sum(next(part)[1] for part in parts)

    def write_delta(self, state: Blob, sealed: Sequence[Blob], snapshot: np.ndarray) -> Blob:
        wanted = (base - snapshot[piece] for piece, base in self._base(state, sealed))
        self.tally = DeltaTally()
        return self._blobs.write(self.tally.encode(self.codec, delta) for delta in wanted)

    def change(self, old: Blob, sealed: Sequence[Blob], new: Blob) -> np.ndarray:
        """What to add to a replica's weights to move it from one base to a new state."""
        change, weights = np.empty(self.size, np.float32), self.state(new).weights
        for piece, base in self._base(old, sealed):
            np.subtract(weights(piece), base, out=change[piece])
        return change

    def _decode_at(self, share: range, position: int, read: Reader) -> np.ndarray:
        length = self._length(share[position])
        return deltas.decode(self.codec, read(position * self._stride, deltas.encoded_size(self.codec, length)), length)

    def decodes(self, share: range, read: Reader) -> bool:
        try:
            for position in range(len(share)):
                self._decode_at(share, position, read)
        except BadData:
            return False
        return True

    def is_delta(self, blob: Blob) -> bool:
        return self.decodes(self.share(0, 1), lambda offset, size: self._blobs.read(blob, offset, size))

    def fits(self, delta: Delta) -> bool:
        sound = delta.stage == self._stage and delta.blob.size == self.coded(delta.codec).encoded_size()
        return sound and all(shard < self._shards for shard in delta.positions)

    def reduce(
        self, share: range, parts: Mapping[str, Part], readers: Mapping[str, Sequence[Reader]], owed: Leftover
    ) -> tuple[Blob, list[str], Leftover]:
        """One slice's weighted mean with what is `owed` added, the authors who were flagged, and what is owed now."""
        sums = {author: [self.coded(part.codec_of(blob)) for blob in part.blobs] for author, part in parts.items()}

        def decoded(position: int) -> np.ndarray:
            rows = np.zeros((len(parts), self._length(share[position])), np.float32)
            for row, author in zip(rows, parts, strict=True):
                try:
                    for own, read in zip(sums[author], readers[author], strict=True):
                        row += own._decode_at(share, position, read)
                except BadData as error:
                    raise BadContribution(author) from error
            return rows

        gram = np.zeros((len(parts), len(parts)))
        for position in range(len(share)):
            rows = decoded(position).astype(np.float64)
            gram += np.einsum("ik,jk->ij", rows, rows)
        weights, suspect = screen(gram, list(parts.values()), self._config.aggregate == "robust", self._step_tokens)
        scratch, leftover = Scratch(self._blobs.folder), {}

        def means() -> Iterator[bytes]:
            for position, piece in enumerate(share):
                mean = np.einsum("i,ik->k", weights.astype(np.float32), decoded(position))
                if piece in owed:
                    mean += np.frombuffer(owed[piece].read(0, mean.nbytes), np.float32)
                data = deltas.encode(self.codec, mean)
                leftover[piece] = scratch.reserve(mean.nbytes)
                leftover[piece].write(0, (mean - deltas.decode(self.codec, data, len(mean))).tobytes())
                yield data

        flagged = [author for author, bad in zip(parts, suspect, strict=True) if bad]
        return self._blobs.write(means()), flagged, leftover

    def apply(self, parent: Blob, slices: Sequence[Blob], tokens: Collection[int]) -> Blob:
        """One step of Nesterov momentum, for contributions of these `tokens`.

        Each multiply and add is its own operation: fused ones round differently.
        """
        if not slices:
            return parent
        state = self.state(parent)
        lr, decay = map(np.float32, outer_rates(self._config, tokens))

        def weights() -> Iterator[np.ndarray]:
            for piece, delta in self._decode(slices):
                with np.errstate(over="ignore", invalid="ignore"):
                    result = state.weights(piece) - lr * (delta + decay * (decay * state.momentum(piece) + delta))
                if not np.isfinite(result).all():
                    raise BadData("the outer step overflowed")
                yield result

        momentum = (decay * state.momentum(piece) + delta for piece, delta in self._decode(slices))
        return write_state(self._blobs, self.size, weights(), momentum)

    def all_finite(self, weights: np.ndarray) -> bool:
        return all(np.isfinite(weights[piece]).all() for piece in self.pieces)

    def is_finite(self, blob: Blob) -> bool:
        state = self.state(blob)
        return all(np.isfinite(state.weights(p)).all() and np.isfinite(state.momentum(p)).all() for p in self.pieces)


def screen(
    gram: np.ndarray, parts: Sequence[Part], robust: bool, step_tokens: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The weight of each delta in the mean, and which are suspect, from their dot products and tokens.

    A delta is clipped to the group's median norm once it is over twice that, with allowance for more tokens.
    With three or more, `robust` leaves out a minority that points against the others. A replica with fewer than
    `step_tokens` has sent only what quantisation left over, which is no measure for the others. A late delta may
    well point against the rest, since the model has moved on.
    """
    tokens = np.array([part.tokens for part in parts], np.float64)
    weights = np.array([part.weight for part in parts])
    norms = np.sqrt(np.diag(gram))
    moved = (norms > 0) & (tokens >= step_tokens)
    if not moved.any():
        moved = norms > 0
    if not moved.any():
        return weights / weights.sum(), np.zeros(len(norms), bool)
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
    opposed &= ~np.array([part.late for part in parts])
    kept = np.where(opposed, 0, weights)
    # Where a replica has stepped and changed nothing, as among rare tokens' rows, honest norms are far apart.
    is_sparse = ((norms == 0) & (tokens >= step_tokens)).any()
    return kept * scale / kept.sum(), opposed | ((norms > 10 * allowance) & ~is_sparse)

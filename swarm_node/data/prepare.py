"""Turn the organiser's documents into token shards, or take over shards that were prepared earlier."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import IO, Any, Literal

import numpy as np
from pydantic import ValidationError

from swarm_node.blobs import Blob, Digest, describe_file
from swarm_node.config.load import is_remote
from swarm_node.config.run import DataSpec, Shard
from swarm_node.config.schema import RunConfig, Section
from swarm_node.data.documents import Piece, read_pieces, split_document
from swarm_node.data.remote import download_shard, fetch
from swarm_node.data.tokenizer import BYTES, END_BYTE, END_TEXT, load_tokenizer, tokenizer_name
from swarm_node.errors import BadData, UserError

SHARD_BYTES = 8_000_000
MIN_SHARDS = 64  # each host of the first stage claims a shard of its own
BATCH_CHARACTERS = 1 << 18
MANIFEST = "prepared.json"
MAX_MANIFEST_BYTES = 1 << 26

Progress = Callable[[int], None]


class Manifest(Section):
    """Describes a prepared folder."""

    format: Literal[1] = 1
    sequence_length: int
    vocabulary: Digest
    data: DataSpec


def _quiet(tokens: int) -> None:
    pass


def prepare_data(config: RunConfig, tokenizer: Any, out: Path, progress: Progress = _quiet) -> DataSpec:
    """Writes shards and tokenizer files to `out`, each named by its digest. `progress` gets the tokens so far.

    With `data.prepared` at a URL, training shards stay there. Raises UserError.
    """
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".preparing-") as folder:
            scratch = Path(folder)
            files = _store_tokenizer(tokenizer, scratch, out)
            if config.data.prepared is None:
                return _build(config, tokenizer, files, scratch, out, progress)
            return _adopt(config, tokenizer, scratch, out, progress).model_copy(update={"tokenizer": files})
    except OSError as error:
        raise UserError(f"Cannot write the data to {out}: {error}. Free some space or choose another folder.") from None


def write_prepared(config: RunConfig, out: Path, progress: Progress = _quiet) -> None:
    """Prepares `data.files` into a folder that `data.prepared` can name, as it is or behind a web server."""
    config = config.model_copy(update={"data": config.data.model_copy(update={"prepared": None})})
    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, out, progress)
    manifest = Manifest(sequence_length=config.data.sequence_length, vocabulary=_fingerprint(tokenizer), data=data)
    partial = out / f".{MANIFEST}"
    partial.write_text(manifest.model_dump_json())
    partial.replace(out / MANIFEST)


def _build(
    config: RunConfig, tokenizer: Any, files: dict[str, Blob], scratch: Path, out: Path, progress: Progress
) -> DataSpec:
    largest = max(tokenizer.get_vocab().values())
    width: Literal[1, 2, 4] = 1 if largest < 1 << 8 else 2 if largest < 1 << 16 else 4
    length = config.data.sequence_length
    most_rows = max(1, SHARD_BYTES // ((length + 1) * width))
    # The split and the number of shards depend on the total, so the tokens go to disk first.
    with (scratch / "tokens").open("w+b") as spool:
        total = 0
        for batch in _batches(_pieces(config)):
            tokens = _tokenise(batch, tokenizer, tokenizer_name(config) == BYTES)
            spool.write(tokens.astype(f"<u{width}").tobytes())
            total += tokens.size
            progress(total)
        spool.flush()
        train, validation = _row_starts(total, length, config.data.validation_fraction)
        count = max(min(MIN_SHARDS, len(train)), -(-len(train) // most_rows))

        def store(starts: range) -> Shard:
            _copy_rows(spool, starts, length + 1, width, scratch / "shard")
            return Shard(blob=_keep(scratch / "shard", out), sequences=len(starts))

        return DataSpec(
            token_bytes=width,
            # Rows are dealt like cards, so that every shard is a sample of the whole corpus.
            train=[store(train[index::count]) for index in range(count)],
            validation=[store(validation[row : row + most_rows]) for row in range(0, len(validation), most_rows)],
            tokenizer=files,
            url=None,
        )


def _pieces(config: RunConfig) -> Iterator[Piece]:
    if not config.data.files:
        for _, text in sorted(topics.items()):
            yield from split_document(text)
    for source in config.data.files:
        yield from read_pieces(source, config.data.text_field)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # even the shortest document costs the tokenizer memory
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _tokenise(batch: list[Piece], tokenizer: Any, is_bytes: bool) -> np.ndarray:
    if is_bytes:  # the tokenizer's own result, a hundred times sooner; 0xFF never occurs in UTF-8
        text = "".join(piece.text + END_TEXT * piece.ends_document for piece in batch)
        raw = np.frombuffer(text.encode().replace(END_TEXT.encode(), b"\xff"), np.uint8)
        return np.where(raw == 0xFF, np.uint16(END_BYTE), raw)
    texts = [piece.text for piece in batch]
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
    tokens: list[int] = []
    for piece, ids in zip(batch, encoded, strict=True):
        tokens += ids
        if piece.ends_document:
            tokens.append(tokenizer.eos_token_id)
    return np.array(tokens, np.uint32)


def _row_starts(total: int, length: int, fraction: float) -> tuple[range, range]:
    """Where training and validation rows start. Rows overlap by one token, but never across the split."""
    held_out = max(length + 1, round(total * fraction)) if fraction else 0
    split = total - held_out
    if split < length + 1:
        raise UserError(
            f"The data has {total:,} tokens: too few for one training row of {length + 1:,} after holding out "
            f"{held_out:,}. Add data, or lower data.sequence_length or data.validation_fraction."
        )
    return range(0, split - length, length), range(split, total - length, length)


def _copy_rows(spool: IO[bytes], starts: range, tokens: int, width: int, to: Path) -> None:
    # Not a memory map: its pages would count as this process's memory.
    with to.open("wb") as file:
        file.writelines(os.pread(spool.fileno(), tokens * width, start * width) for start in starts)


def _keep(path: Path, out: Path) -> Blob:
    blob = describe_file(path)
    path.replace(out / blob.digest)
    return blob


def _store_tokenizer(tokenizer: Any, scratch: Path, out: Path) -> dict[str, Blob]:
    tokenizer.save_pretrained(scratch / "tokenizer")
    return {path.name: _keep(path, out) for path in sorted((scratch / "tokenizer").iterdir()) if path.is_file()}


def _fingerprint(tokenizer: Any) -> str:
    """Unlike the saved files, this is the same under every version of transformers."""
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()


def _adopt(config: RunConfig, tokenizer: Any, scratch: Path, out: Path, progress: Progress) -> DataSpec:
    source = str(config.data.prepared).rstrip("/")
    remote = is_remote(source)
    manifest = _read_manifest(source)
    length = config.data.sequence_length
    if manifest.sequence_length != length:
        raise UserError(
            f"{source} was prepared with data.sequence_length {manifest.sequence_length}, not {length}. "
            "Set that length, or run `swarm-node prepare` again."
        )
    if manifest.vocabulary != _fingerprint(tokenizer):
        raise UserError(
            f"{source} was prepared with another tokenizer than {tokenizer_name(config)}. "
            "Set data.tokenizer to that one, or run `swarm-node prepare` again."
        )
    data = manifest.data
    total = 0
    # From a URL, one training shard shows the organiser a bad upload before volunteers meet it.
    for shard in [*(data.train[:1] if remote else data.train), *data.validation]:
        try:
            if remote:
                download_shard(source, shard.blob, out / shard.blob.digest)
            else:
                _copy_shard(Path(source), shard.blob, scratch, out)
        except (OSError, BadData) as error:
            raise UserError(f"Cannot take a shard from {source}: {error}. Copy the whole folder again.") from None
        total += shard.sequences * length
        progress(total)
    return data.model_copy(update={"url": source if remote else None})


def _read_manifest(source: str) -> Manifest:
    place = f"{source}/{MANIFEST}"
    remedy = "Set data.prepared to a folder that this version's `swarm-node prepare` wrote, or to its http(s) URL."
    try:
        text = b"".join(fetch(place, MAX_MANIFEST_BYTES)) if is_remote(source) else Path(place).read_bytes()
        return Manifest.model_validate_json(text)
    except (OSError, BadData) as error:
        raise UserError(f"Cannot read {place}: {error}. {remedy}") from None
    except ValidationError:
        raise UserError(f"{place} is damaged or has another format version. {remedy}") from None


def _copy_shard(folder: Path, blob: Blob, scratch: Path, out: Path) -> None:
    copy = Path(shutil.copyfile(folder / blob.digest, scratch / "shard"))
    if describe_file(copy) != blob:
        raise BadData(f"{blob.digest} does not match its digest")
    copy.replace(out / blob.digest)

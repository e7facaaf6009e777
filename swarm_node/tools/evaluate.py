"""The loss of a saved model, computed with plain transformers."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from swarm_node.data.documents import read_pieces
from swarm_node.errors import UserError
from swarm_node.model.folder import SavedModel, open_model, open_tokenizer

_TOKENS_A_BATCH = 4096
_LOGITS_A_BATCH = 1 << 25


def evaluate_text(folder: Path, data: Path, device: str | None, text_field: str = "text") -> dict[str, float]:
    """`loss` in nats a token, `perplexity` and `tokens`.

    Documents are packed as for training, in windows of the run's sequence length. All tokens but the first count once.
    """
    tokenizer = open_tokenizer(Path(folder))
    next(read_pieces(str(data), text_field))  # a wrong path should not wait for the model to load
    saved = open_model(Path(folder), device)
    total, count = _summed_loss(saved, _windows(_tokens(tokenizer, str(data), text_field), saved))
    if not count:
        raise UserError(f"{data} is a single token. Give a longer text.")
    loss = total / count
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": count}


def evaluate_rows(folder: Path, rows: np.ndarray, device: str | None = None) -> float:
    """The mean loss in nats a token over `rows` of shape [N, T + 1]."""
    if rows.ndim != 2 or not len(rows) or rows.shape[1] < 2:
        raise ValueError(f"no tokens to predict in rows of shape {rows.shape}")
    saved = open_model(Path(folder), device)
    size = _rows_a_batch(saved, rows.shape[1] - 1)
    total, count = _summed_loss(saved, (rows[start : start + size] for start in range(0, len(rows), size)))
    return total / count


def _rows_a_batch(saved: SavedModel, length: int) -> int:
    return max(1, min(_TOKENS_A_BATCH, _LOGITS_A_BATCH // saved.model.config.vocab_size) // length)


def _tokens(tokenizer: Any, source: str, text_field: str) -> Iterator[list[int]]:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for piece in read_pieces(source, text_field):
        ids = tokenizer(piece.text, add_special_tokens=False, verbose=False)["input_ids"]
        yield ids + end if piece.ends_document else ids


def _windows(pieces: Iterable[list[int]], saved: SavedModel) -> Iterator[np.ndarray]:
    """Batches of rows that overlap by one token, and a shorter row for what is left."""
    length = saved.context
    step = length * _rows_a_batch(saved, length)

    def rows(tokens: list[int]) -> np.ndarray:
        return np.array([tokens[start : start + length + 1] for start in range(0, len(tokens) - length, length)])

    held: list[int] = []
    for piece in pieces:
        held += piece
        while len(held) > step:
            yield rows(held[: step + 1])
            del held[:step]
    if len(held) > length:
        yield rows(held)
        del held[: (len(held) - 1) // length * length]
    if len(held) > 1:
        yield np.array([held])


@torch.inference_mode()
def _summed_loss(saved: SavedModel, batches: Iterable[np.ndarray]) -> tuple[float, int]:
    total, count = 0.0, 0
    for batch in batches:
        rows = torch.from_numpy(batch.astype(np.int64)).to(saved.device)
        logits = saved.model(input_ids=rows[:, :-1].contiguous(), use_cache=False).logits
        total += functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten(), reduction="sum").item()
        count += rows[:, 1:].numel()
    return total, count

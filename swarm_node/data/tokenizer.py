"""The run's tokenizer."""

import os
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from swarm_node.config.schema import RunConfig
from swarm_node.errors import UserError

BYTES = "bytes"
END_TEXT = "<|endoftext|>"
END_BYTE = 256


def tokenizer_name(config: RunConfig) -> str:
    return config.data.tokenizer or config.model.pretrained or BYTES


def load_tokenizer(config: RunConfig) -> Any:
    """A fast tokenizer with an end token. It runs no code from the hub. Raises UserError."""
    name = tokenizer_name(config)
    if name == BYTES:
        return byte_tokenizer()
    key = "data.tokenizer" if config.data.tokenizer else "model.pretrained"
    if os.path.isabs(name) and not os.path.isdir(name):
        raise UserError(f"{key} names the folder {name}, which does not exist. Give a folder or a hub name.")
    revision = config.model.revision if name == config.model.pretrained else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # the hub client, transformers and tokenizers share no base class
        raise UserError(f"Cannot load a tokenizer from {name} ({key}): {_diagnose(error)}") from None
    # Given a model's config and no vocabulary, transformers makes a tokenizer of special tokens alone.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} ({key}) has no tokenizer.json. Set data.tokenizer to one that has, or to `bytes`.")
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer of {name} has no end token. Set data.tokenizer to a causal model's tokenizer.")
    return tokenizer


def byte_tokenizer() -> Any:
    """Token `i` is the byte `i` of UTF-8 text, and token 256 ends a document."""
    # A byte-level vocabulary spells printable bytes as themselves, and the others as characters from 256 up.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(character for character in alphabet if ord(character) >= 256))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END_TEXT])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END_TEXT,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def _diagnose(error: Exception) -> str:
    text = str(error).strip()
    if "gated" in text.lower():
        return "it is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
    if "trust_remote_code" in text:
        return "it needs its own code, which is never run here. Set data.tokenizer to another one."
    if "not a valid model identifier" in text:
        return "the hub has no such model. Check the name; for a private one, run `hf auth login` or set HF_TOKEN."
    cause = text.partition("\n")[0].rstrip(". ") or type(error).__name__
    return f"{cause}. Check the name and your connection, or give a folder with a tokenizer.json."

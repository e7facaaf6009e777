"""Samples text from a saved model."""

import math
from pathlib import Path

import torch
from transformers import GenerationConfig

from swarm_node.errors import UserError
from swarm_node.model.folder import open_model, open_tokenizer

# Below this, sampling picks the likeliest token anyway, and dividing the logits may overflow.
_GREEDY_BELOW = 1e-4


def generate(
    folder: Path, prompt: str, max_tokens: int, temperature: float, seed: int | None, device: str | None
) -> str:
    """The prompt and what follows it, up to the end token or `max_tokens` new ones. Temperature 0 is greedy."""
    if max_tokens < 1:
        raise UserError(f"Cannot generate {max_tokens} tokens. Ask for 1 or more.")
    if not 0 <= temperature < math.inf:
        raise UserError(
            f"The temperature is {temperature}. Use 0 for the likeliest text, or up to about 1 for variety."
        )
    tokenizer = open_tokenizer(Path(folder))
    saved = open_model(Path(folder), device)
    end = tokenizer.eos_token_id
    # In training, a document starts after the end token of the one before.
    tokens = tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"] or [end]
    start, limit = (0 if prompt else 1), len(tokens) + max_tokens
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature >= _GREEDY_BELOW else {}

    with torch.random.fork_rng([saved.device] if saved.device.type == "cuda" else []):
        torch.manual_seed(torch.seed() if seed is None else seed % (1 << 64))
        while len(tokens) < limit:
            # A model writes noise past the length that it was trained on, so the window slides.
            window = tokens if len(tokens) <= saved.context else tokens[-max(1, saved.context * 3 // 4) :]
            count = min(limit - len(tokens), saved.context + 1 - len(window))
            ids = torch.tensor([window], device=saved.device)
            settings = GenerationConfig(max_new_tokens=count, eos_token_id=end, pad_token_id=end, **sampling)
            output = saved.model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=settings
            )
            tokens = tokens + output[0, len(window) :].tolist()
            if tokens[-1] == end:
                tokens.pop()
                break
    return tokenizer.decode(tokens[start:])

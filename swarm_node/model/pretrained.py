"""Reads one stage's part of pretrained weights."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from swarm_node.config.run import ModelSpec
from swarm_node.errors import UserError
from swarm_node.model import hub
from swarm_node.model.skeleton import Model, building, make_config, model_class, prune


def stage_keys(spec: ModelSpec, index: int, stored: Iterable[str]) -> dict[str, str]:
    """A stage's tensors: for each name to load, the stored key that holds it. They differ for tied weights."""
    prefix = model_class(make_config(spec.config)).base_model_prefix + "."
    keys = {key: key for key in stored}
    # Some checkpoints are of the bare model, without its prefix.
    bare = {key.removeprefix(prefix): key for key in keys}
    for pair in spec.tied:
        for wanted, twin in (pair, pair[::-1]):
            if wanted.removeprefix(prefix) not in bare and twin.removeprefix(prefix) in bare:
                keys[wanted] = bare[twin.removeprefix(prefix)]

    lo, hi = spec.stages[index].blocks
    in_block = re.compile(rf"(?:^|\.){re.escape(spec.anatomy.blocks.rpartition('.')[2])}\.(\d+)\.")
    before = tuple(name.removeprefix(prefix) + "." for name in spec.anatomy.before)

    def is_ours(key: str) -> bool:
        if match := in_block.search(key):
            return lo <= int(match[1]) < hi
        return index == (0 if key.removeprefix(prefix).startswith(before) else len(spec.stages) - 1)

    return {name: key for name, key in keys.items() if is_ours(name)}


def _local_path(spec: ModelSpec, name: str, files: Mapping[str, Path]) -> Path:
    if spec.hub is None:
        return files[name]
    path = hub.download(spec.hub.repo, spec.hub.revision, name) if name.endswith(".safetensors") else None
    if path is None:
        raise UserError(f"{spec.hub.repo} has no safetensors file {name}. Ask the organiser to check the run's model.")
    return path


def load_pretrained(spec: ModelSpec, index: int, files: Mapping[str, Path], dtype: torch.dtype) -> Model:
    """The pruned model on the CPU. transformers does the loading, as it knows each family's older key names."""
    config = make_config(spec.config)
    base = model_class(config)

    def build(self: Model, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        prune(self, spec.anatomy, *spec.stages[index].blocks)

    # transformers picks its key conversions by the class's name and module.
    members = {"__init__": build, "__module__": base.__module__, "can_generate": classmethod(lambda _: False)}
    pruned: Any = type(base.__name__, (base,), members)

    with ExitStack() as stack:
        slices = {}
        for name in spec.stages[index].weight_files:
            path = _local_path(spec, name, files)
            try:
                file = stack.enter_context(safe_open(path, framework="pt"))
            except SafetensorError as error:
                raise UserError(f"{name} is not a safetensors file ({error}). Delete {path} and try again.") from error
            slices.update({key: file.get_slice(key) for key in file.keys()})  # noqa: SIM118 (not a dict)
        state = {name: slices[key] for name, key in stage_keys(spec, index, slices).items()}
        with building():
            model, report = pruned.from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=dtype,
                use_kernels=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    if wrong := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise UserError(
            f"The pretrained weights do not match their config: {len(wrong)} tensors are missing or of another shape, "
            f"such as {wrong[0]}. model.pretrained must be a complete causal language model."
        )
    return model

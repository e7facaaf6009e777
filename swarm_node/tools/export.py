"""Writes a checkpoint as a folder that plain transformers loads."""

import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from swarm_node.blobs import Blob
from swarm_node.config.run import Run
from swarm_node.errors import BadData, UserError
from swarm_node.model.device import DTYPES
from swarm_node.model.folder import BASE_FOLDER, MANIFEST
from swarm_node.model.load import checked_skeleton, load_base, needed_files
from swarm_node.model.lora import A_SUFFIX, B_SUFFIX, is_transposed, targets_of
from swarm_node.model.skeleton import building, make_config, make_skeleton, sanitise

Tensors = dict[str, torch.Tensor]

# The run names its tokenizer's files, and a name such as config.json or x.py would turn data into code.
_TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(merges|vocab)\.txt|\w[\w.]*\.model|chat_template\.jinja"
)


def needed_blobs(run: Run) -> list[Blob]:
    """The files that `write_export` will ask for. An adapter takes its base along unless that is on the hub."""
    names = {name for index in range(len(run.model.stages)) for name in needed_files(run, index, initial=False)}
    return [*run.data.tokenizer.values(), *(run.model.files[name] for name in sorted(names))]


def write_export(
    run: Run,
    weights: Callable[[int], np.ndarray],
    files: Callable[[Blob], Path],
    out: Path,
    *,
    dtype: Literal["fp32", "bf16"],
    merge: bool,
    round: int,
    tokens: int,
    contributors: Mapping[str, int],
) -> None:
    """`out` appears whole or not at all. It may be absent, empty, or an earlier export with nothing added."""
    out = out.resolve()
    check_destination(out)
    adapter = run.config.model.lora is not None and not merge
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            folder = Path(scratch, "new")
            folder.mkdir()
            if not adapter:
                _write_model(run, lambda index: _whole_stage(run, index, weights, files), folder, DTYPES[dtype])
            else:
                _write_adapter(run, weights, folder, out, DTYPES[dtype])
                if not run.model.hub:
                    _write_model(run, lambda index: _base(run, index, files), folder / BASE_FOLDER, DTYPES[dtype])
            _write_tokenizer(run, files, folder)
            (folder / "README.md").write_text(_model_card(run, adapter, round, tokens, contributors), encoding="utf-8")
            facts = {"round": round, "tokens": tokens, "sequence_length": run.config.data.sequence_length}
            _write_json(folder / MANIFEST, {"format": 1, **facts, "files": _listing(folder)})
            _swap_in(folder, out, Path(scratch, "old"))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror or error}. Free some space, or change --out.") from error


def check_destination(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a new or empty folder.")
    try:
        ours = {MANIFEST, *json.loads((out / MANIFEST).read_text(encoding="utf-8"))["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if others := [name for name in _listing(out) if name not in ours]:
        raise UserError(f"{out} holds {others[0]}, which no export wrote. Give --out a new or empty folder.")


def _listing(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def _swap_in(folder: Path, out: Path, old: Path) -> None:
    # safetensors makes its files private, and a model is there to be shared.
    for path in folder.rglob("*.safetensors"):
        shutil.copymode(folder / MANIFEST, path)
    check_destination(out)  # a long export leaves time to put something there
    if out.exists():
        os.rename(out, old)
    try:
        os.rename(folder, out)
    except BaseException:
        if old.exists():
            os.rename(old, out)
        raise


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _trained(run: Run, index: int, flat: np.ndarray) -> Tensors:
    stage = run.model.stages[index]
    if flat.shape != (stage.size,):
        raise BadData(f"stage {index} has {flat.size} weights, not {stage.size}")
    tensors, start = {}, 0
    for name, shape in stage.layout:
        end = start + math.prod(shape)
        tensors[name] = torch.from_numpy(np.array(flat[start:end], dtype=np.float32)).view(shape)
        start = end
    return tensors


def _base(run: Run, index: int, files: Callable[[Blob], Path]) -> Tensors:
    paths = {name: files(run.model.files[name]) for name in needed_files(run, index, initial=False)}
    state = load_base(run, index, paths, torch.float32, initial=False).state_dict()
    # Weights that were tied may share memory, which safetensors refuses.
    tied = {name for pair in run.model.tied for name in pair}
    return {name: tensor.clone() if name in tied else tensor for name, tensor in state.items()}


def _whole_stage(run: Run, index: int, weights: Callable[[int], np.ndarray], files: Callable[[Blob], Path]) -> Tensors:
    skeleton = checked_skeleton(run, index)
    stage, lora = run.model.stages[index], run.config.model.lora
    state = _base(run, index, files) if stage.frozen else {}
    trained = _trained(run, index, weights(index))
    if not lora:
        return state | trained
    for target in targets_of(stage.layout):
        change = trained[target + B_SUFFIX] @ trained[target + A_SUFFIX] * (lora.alpha / lora.rank)
        state[target + ".weight"] = state[target + ".weight"] + (
            change.T if is_transposed(skeleton, target) else change
        )
    return state


def _write_model(run: Run, stage_tensors: Callable[[int], Tensors], folder: Path, dtype: torch.dtype) -> None:
    folder.mkdir(exist_ok=True)
    checked_skeleton(run, 0)
    skeleton = make_skeleton(make_config(run.model.config))
    parameters = {name for name, _ in skeleton.named_parameters()}
    count, size, shards = len(run.model.stages), 0, {}
    for index in range(count):
        state = {name: value.to(dtype) if name in parameters else value for name, value in stage_tensors(index).items()}
        # The family's published key names, which other programs expect.
        state = {name: value.contiguous() for name, value in revert_weight_conversion(skeleton, state).items()}
        file = f"model-{index + 1:05}-of-{count:05}.safetensors"
        save_file(state, folder / file, metadata={"format": "pt"})
        shards.update(dict.fromkeys(state, file))
        size += sum(value.nbytes for value in state.values())
        del state
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": shards})
    config = make_config(run.model.config)
    config.architectures, config.dtype = [type(skeleton).__name__], dtype
    tokens = {key: getattr(config, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    with building():
        config.save_pretrained(folder)
        GenerationConfig(**tokens).save_pretrained(folder)


def _write_adapter(run: Run, weights: Callable[[int], np.ndarray], folder: Path, out: Path, dtype: torch.dtype) -> None:
    import peft  # takes seconds, and most runs do without

    lora, hub = run.config.model.lora, run.model.hub
    assert lora is not None
    state, targets, transposed = {}, set(), False
    for index, stage in enumerate(run.model.stages):
        own = targets_of(stage.layout)
        transposed = is_transposed(checked_skeleton(run, index), own[0])
        targets |= {name.removeprefix(run.model.anatomy.blocks + ".").partition(".")[2] for name in own}
        for name, value in _trained(run, index, weights(index)).items():
            state["base_model.model." + name.replace(".default.", ".")] = value.to(dtype)
    save_file(state, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=hub.repo if hub else str(out / BASE_FOLDER),
        revision=hub.revision if hub else None,
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=sorted(targets),
        fan_in_fan_out=transposed,
        inference_mode=True,
    ).save_pretrained(str(folder))


def _write_tokenizer(run: Run, files: Callable[[Blob], Path], folder: Path) -> None:
    for name, blob in run.data.tokenizer.items():
        if name == "tokenizer_config.json":
            try:
                given = dict(json.loads(files(blob).read_text(encoding="utf-8")))
            except (ValueError, TypeError) as error:
                raise BadData(f"the run's {name} is not a JSON object") from error
            kept = {key: value for key, value in sanitise(given).items() if not key.endswith(("_file", "_files"))}
            _write_json(folder / name, kept | {key: given[key] for key in given.keys() & {"tokenizer_class"}})
        elif _TOKENIZER_FILE.fullmatch(name):
            shutil.copyfile(files(blob), folder / name)


def _as_text(name: str) -> str:
    """A stranger's words as a code span, in which Markdown sees no link, tag or table cell."""
    return "`" + ("".join(c if c.isprintable() and c not in "`|<>" else " " for c in name[:100]).strip() or "?") + "`"


def _model_card(run: Run, adapter: bool, round: int, tokens: int, contributors: Mapping[str, int]) -> str:
    config, hub = run.config, run.model.hub
    header = [f"library_name: {'peft' if adapter else 'transformers'}", "pipeline_tag: text-generation"]
    start = "pretrained weights" if config.model.pretrained else "random weights"
    if hub:
        header.append(f"base_model: {json.dumps(hub.repo)}")
        start = f"`{hub.repo}` at `{hub.revision}`"
    trained = f"{sum(stage.size for stage in run.model.stages):,}"
    if lora := config.model.lora:
        trained += f" (LoRA of rank {lora.rank}, {'as an adapter' if adapter else 'merged'})"
    facts = {
        "Family": _as_text(run.model.config["model_type"]),
        "Started from": start,
        "Trained parameters": trained,
        "Blocks": f"{run.boundaries[-1]} in {len(run.model.stages)} stages",
        "Tokens": f"{tokens:,} of {config.training.total_tokens:,}",
        "Rounds": round,
        "Sequence length": config.data.sequence_length,
        "Optimizer": f"{config.training.optimizer} at {config.training.lr:g}, with DiLoCo",
    }
    ranked = sorted(contributors.items(), key=lambda item: (-item[1], item[0]))
    lines = [
        *["---", *header, "tags: [swarm-node]", "---", ""],
        *[f"# {_as_text(config.name)}", "", "Trained by volunteers with swarm-node.", ""],
        *["| Run | |", "| --- | --- |", *(f"| {key} | {value} |" for key, value in facts.items()), ""],
        *["## Use", "", "```python", *["import swarm_node  # registers this family"] * run.model.reversible],
        *["from transformers import AutoModelForCausalLM, AutoTokenizer", ""],
        "model = AutoModelForCausalLM.from_pretrained(folder)" + ("  # needs peft" if adapter else ""),
        *["tokenizer = AutoTokenizer.from_pretrained(folder)", "```", ""],
        *["## Contributors", "", "| Name | Tokens |", "| --- | ---: |"],
        *(f"| {_as_text(name)} | {count:,} |" for name, count in ranked),
    ]
    return "\n".join(lines) + "\n"

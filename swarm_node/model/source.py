"""The organiser's side of pretrained weights: finds them, and says or arranges how peers get them."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from swarm_node.blobs import describe_file
from swarm_node.config.run import HubSource, ModelSpec
from swarm_node.errors import UserError
from swarm_node.model import hub
from swarm_node.model.pretrained import stage_keys

_SAFETENSORS, _PICKLED = "model.safetensors", "pytorch_model.bin"


@dataclass(frozen=True)
class Source:
    """A folder, or a hub model at one commit."""

    name: str
    pinned: HubSource | None

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Source":
        if Path(name).expanduser().is_dir():
            return cls(name, None)
        path = hub.download(name, revision, "config.json")
        if path is None:
            raise UserError(f"{name} has no config.json. model.pretrained must be a transformers model.")
        # The cache keeps a file under snapshots/<commit>/.
        return cls(name, HubSource(repo=name, revision=path.parent.name))

    def has(self, file: str) -> bool:
        return hub.exists(self.pinned, file) if self.pinned else (Path(self.name).expanduser() / file).is_file()

    def path(self, file: str) -> Path:
        if self.pinned:
            path = hub.download(self.pinned.repo, self.pinned.revision, file)
        else:
            path = Path(self.name).expanduser() / file
        if path is None or not path.is_file():
            raise UserError(f"{self.name} has no {file}. model.pretrained must be a model saved by `save_pretrained`.")
        return path

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            value = json.loads(self.path(file).read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise UserError(f"{file} of {self.name} is not JSON ({error}). Save or download it again.") from error
        if not isinstance(value, dict):
            raise UserError(f"{file} of {self.name} is not a JSON object. Save or download it again.")
        return value

    def weight_format(self) -> str:
        for file in (_SAFETENSORS, _PICKLED):
            if self.has(file) or self.has(file + ".index.json"):
                return file
        raise UserError(f"{self.name} has no {_SAFETENSORS} or {_PICKLED}. Give a model saved by `save_pretrained`.")

    def weight_map(self, file: str) -> dict[str, str] | None:
        """The shard of each key, or None if the weights are one file."""
        return None if self.has(file) else self.read_json(file + ".index.json")["weight_map"]


def attach_weights(spec: ModelSpec, source: Source, out: Path) -> ModelSpec:
    """Names each stage's files. Weights that peers cannot safely download are written to `out`, a file a stage."""
    file = source.weight_format()
    shards = source.weight_map(file)
    indices = range(len(spec.stages))
    if source.pinned and file == _SAFETENSORS:
        names = [
            sorted({shards[key] for key in stage_keys(spec, index, shards).values()}) if shards else [file]
            for index in indices
        ]
        update: dict[str, Any] = {"hub": source.pinned}
    else:
        tensors: dict[str, torch.Tensor] = {}
        for shard in sorted(set(shards.values())) if shards else [file]:
            tensors.update(_map_file(source.path(shard), pickled=file == _PICKLED))
        out.mkdir(parents=True, exist_ok=True)
        names = [[f"weights-{index:03}.safetensors"] for index in indices]
        for index, (name,) in enumerate(names):
            keys = stage_keys(spec, index, tensors)
            # Copies, because safetensors refuses tensors that share memory.
            save_file({new: tensors[key].contiguous().clone() for new, key in keys.items()}, out / name)
        update = {"files": {name: describe_file(out / name) for (name,) in names}}
    stages = [stage.model_copy(update={"weight_files": own}) for stage, own in zip(spec.stages, names, strict=True)]
    return spec.model_copy(update={**update, "stages": stages})


def _map_file(path: Path, *, pickled: bool) -> dict[str, torch.Tensor]:
    """Tensors backed by the file, so that only the stage being written is in memory."""
    try:
        if not pickled:
            return load_file(path)
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"  # the older format cannot be mapped
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UserError(f"{path} is damaged, or holds more than tensors. Save or download the model again.") from error

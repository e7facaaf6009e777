"""What a trained tensor's name and shape say about it. Needs neither torch nor transformers."""

from swarm_node.config.run import Anatomy


def is_block_matrix(anatomy: Anatomy, name: str, shape: list[int]) -> bool:
    """Whether Muon may take a tensor: a matrix inside a block. Adapters are too thin to orthogonalise."""
    return len(shape) == 2 and name.startswith(anatomy.blocks + ".") and ".lora_" not in name

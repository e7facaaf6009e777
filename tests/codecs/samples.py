"""Inputs that break naive quantisers."""

import numpy as np

from swarm_node.codecs.axes import Tracker

KINDS = ["normal", "outliers", "heavy", "sparse", "constant", "offset", "tiny", "huge"]


def sample(kind: str, shape, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape)
    match kind:
        case "outliers":
            x[..., ::37] *= 1000
        case "heavy":
            x = rng.standard_cauchy(shape)
        case "sparse":
            x *= rng.random(shape) < 0.02
        case "constant":
            x[...] = rng.uniform(-4, 4)
        case "offset":
            x += 20
        case "tiny":
            x *= 1e-30
        case "huge":
            x *= 1e30
    return x.astype(np.float32)


def between_renewals(shape, device) -> Tracker:
    """Renewing axes is the one thing that may wait for a device."""
    tracker = Tracker(shape, device)
    tracker.due = -1
    return tracker


def relative_error(decoded, x) -> float:
    decoded, x = np.asarray(decoded, np.float64), np.asarray(x, np.float64)
    return np.linalg.norm(decoded - x) / max(np.linalg.norm(x), 1e-300)

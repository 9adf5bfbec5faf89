"""What running inside a model adds to a kernel's time alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence, Tuple

import numpy as np


class Cache(NamedTuple):
    """A kernel looped alone keeps its data in a cache of this size, while a larger model pushes them out."""

    bytes: float
    weight_ns_per_byte: float
    activation_ns_per_byte: float


@dataclass(frozen=True)
class Context:
    invoke_ms: float = 0.0  # once for each run of a model
    kernel_ms: float = 0.0  # for each kernel; may be negative
    caches: Tuple[Cache, ...] = ()
    # Half the 90% interval is hypot(base, per_spread * the kernels' time-weighted spread).
    interval_base: float = 0.05
    interval_per_spread: float = 1.0


def evicted_share(model_bytes: np.ndarray, kernel_bytes: np.ndarray, cache_bytes: Sequence[float]) -> np.ndarray:
    """For each kernel and cache, the share of its data that is in the cache when alone but not inside its model."""

    def spilled(footprint: np.ndarray) -> np.ndarray:
        """Nothing at half the cache's size, everything at twice."""
        return np.clip(np.log2(np.maximum(footprint, 1)[:, None] / np.array(cache_bytes)) / 2 + 0.5, 0, 1)

    return np.maximum(spilled(model_bytes) - spilled(kernel_bytes), 0)

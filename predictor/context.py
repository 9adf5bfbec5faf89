"""What running inside a model adds to a kernel's time alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence, Tuple, Union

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
    launch_ms: float = 0.0  # where kernels go through a queue, the time to put one in while earlier ones run
    # Whether only activations push activations out of a cache, and only the rows that a lookup reads count as weights.
    by_kind: bool = False
    # What other programs push through a shared cache. Weights are lost to that if it is long until they are read again.
    traffic_bytes_per_ms: float = 0.0


def waits_ms(ms: np.ndarray, launch_ms: np.ndarray, bounds: Union[Sequence[int], np.ndarray]) -> np.ndarray:
    """How long the device stands idle before each kernel, which cannot start until it has been launched.

    The kernels of several models lie end to end, between `bounds`.
    """
    # Each model starts so far ahead that the running maximum never reaches back into the one before.
    firsts, counts = np.asarray(bounds[:-1]), np.diff(bounds)
    ahead = np.cumsum(launch_ms) - np.cumsum(ms) + ms
    offset = np.repeat(np.arange(len(counts)) * 4 * (np.ptp(ahead) + np.abs(launch_ms).max()), counts)
    waits = np.diff(np.maximum.accumulate(ahead + offset), prepend=0.0)
    waits[firsts] = launch_ms[firsts]
    return waits


def spilled(footprint: np.ndarray, cache_bytes: Sequence[float]) -> np.ndarray:
    """For each footprint and cache, the share that misses it: from none to all over one doubling about its size."""
    return np.clip(np.log2(np.maximum(footprint, 1)[:, None] / np.array(cache_bytes)) + 0.5, 0, 1)

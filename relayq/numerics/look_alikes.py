"""Find the samples that show nearly the same thing, as the frames of a video or crops of one photo do.

Such a sample is no evidence that a range holds on other data: its twins vouch for it.
"""

from collections.abc import Sequence

import numpy as np

# Unrelated photos are never closer than about this share of the median distance between two samples.
CLOSE = 0.7
FEWEST_SAMPLES = 8
# In fewer dimensions, unrelated samples are often close by chance.
FEWEST_FEATURES = 512


def group_look_alikes(tensors: Sequence[np.ndarray]) -> np.ndarray | None:
    """Each sample's group, numbered from 0, from some `[samples, features]` that describe them.

    None unless the groups are at most half as many as the samples.
    """
    count = len(tensors[0]) if tensors else 0
    if count < FEWEST_SAMPLES or sum(x.shape[1] for x in tensors) < FEWEST_FEATURES:
        return None
    distances = np.sqrt(sum(map(_squared_distances, tensors)))
    limit = CLOSE * np.median(distances)
    leaders: list[int] = []
    for sample in range(count):
        if not (distances[sample, leaders] <= limit).any():
            leaders.append(sample)
    return distances[:, leaders].argmin(axis=1) if 1 < len(leaders) <= count / 2 else None


def _squared_distances(features: np.ndarray) -> np.ndarray:
    """Every feature counts alike, and so does every tensor."""
    values = features.astype(np.float64)
    standard = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-3 * values.mean() + 1e-30)
    products = standard @ standard.T
    lengths = np.diag(products)
    squares = np.maximum(lengths[:, None] + lengths - 2 * products, 0)
    return squares / (squares.mean() or 1)

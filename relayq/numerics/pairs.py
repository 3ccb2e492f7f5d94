"""Weights whose products can be summed in pairs in 16 bits.

Without VNNI, ONNX Runtime and OpenVINO multiply by `vpmaddubsw`, which adds two neighbouring products of a
byte and a weight, and saturates. It cannot if the two weights sum to at most 128 either way: 255 * 128 is
below 2^15. Filters are [filters, taps..., channels], and a runtime goes along the channels.
"""

import numpy as np

MOST_SUM = 128


def beside_sums(filters: np.ndarray, largest_code: int) -> np.ndarray:
    """What each filter's range must cover: its weights, and the sums of its pairs, scaled to their limit."""
    rows, share = filters.reshape(len(filters), -1), largest_code / MOST_SUM
    sums = [(rows[:, first] + rows[:, second]) * share for first, second in _pairings(filters)]
    return np.concatenate([rows, *sums], axis=1).reshape(len(filters), *[1] * (filters.ndim - 2), -1)


def with_small_sums(codes: np.ndarray) -> np.ndarray:
    """The two codes of a pair that sums to too much share the excess.

    Both have its sign, so both move towards zero, which puts no other pair over the limit.
    """
    rows = codes.reshape(len(codes), -1).astype(np.int16)
    for first, second in _pairings(codes):
        sums = rows[:, first] + rows[:, second]
        excess = sums - np.clip(sums, -MOST_SUM, MOST_SUM)
        rows[:, first] -= excess // 2
        rows[:, second] -= excess - excess // 2
    return rows.astype(codes.dtype).reshape(codes.shape)


def _pairings(filters: np.ndarray) -> list[tuple[slice, slice]]:
    """The places in a flat filter of each pair's first weight, and of its second.

    With an odd number of channels, a pair may start anywhere: some kernels pad each tap, and some do not.
    """
    starts = (0, 1) if filters.shape[-1] % 2 else (0,)
    return [(slice(start, -1, 2), slice(start + 1, None, 2)) for start in starts]

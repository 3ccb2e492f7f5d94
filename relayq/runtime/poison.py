"""What fills the results of a CUDA module that met a bad value. A GPU kernel has no way to raise an error."""

import numpy as np

# A quiet NaN that no arithmetic makes, so that it differs from the NaN of a float model.
NAN_BITS = 0x7FC0BAD0


def poison_of(dtype: str) -> np.ndarray | None:
    """For signed integers it is the least one. Narrower types have no value to spare."""
    if dtype == "float32":
        return np.array(NAN_BITS, "int32").view(dtype)
    return np.array(np.iinfo(dtype).min, dtype) if dtype in ("int32", "int64") else None


def is_poisoned(result: np.ndarray) -> bool:
    poison = poison_of(result.dtype.name)
    return poison is not None and result.flat[:1].tobytes() == poison.tobytes()

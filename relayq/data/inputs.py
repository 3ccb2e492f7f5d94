"""Matching one item of a dataset to the model's inputs: names first, then values."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from relayq.errors import RelayqError
from relayq.graph.sizes import Symbol


class InputType(Protocol):
    """Anything with a shape and a dtype: a graph's tensor type, or an array."""

    @property
    def shape(self) -> Any: ...

    @property
    def dtype(self) -> Any: ...


InputTypes = Mapping[str, InputType]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Batch:
    """One call's inputs, in the model's exact shapes and dtypes.

    The first `count` of its `size` samples are new. The rest, in a last batch, repeat them. `given` has the
    open sizes of the call that the user gave, of which this may be a part.
    """

    arrays: Arrays
    count: int
    size: int
    given: Mapping[Symbol, int] = field(default_factory=dict)


def name_values(item: Any, names: list[str], where: str) -> dict[str, Any]:
    """The item's value for each input. What is left over, such as a label, is dropped."""
    if isinstance(item, Mapping):
        return {name: _look_up(item, name, where) for name in names}
    is_row = isinstance(item, tuple | list) and len(item) > 0
    if is_row and isinstance(item[0], Mapping):
        return name_values(item[0], names, where)
    values = item if is_row and (len(names) > 1 or np.ndim(getattr(item[0], "shape", 0))) else [item]
    if len(values) < len(names):
        raise RelayqError(
            f"{where} has {len(values)} array(s), but the model has {len(names)} inputs: "
            f"{_listed(names)}. Give a dict, or an .npz file, with one key per input."
        )
    if len(names) == 1 and len(values) > 1 and values[0].shape == getattr(values[1], "shape", None) != ():
        raise RelayqError(
            f"{where} has {len(values)} arrays of one shape, which could be samples, or an input and "
            f"its target. Stack the samples, or give a dict such as {{{names[0]!r}: array}}."
        )
    return dict(zip(names, values, strict=False))


def _look_up(item: Mapping[Any, Any], name: str, where: str) -> Any:
    if name in item:
        return item[name]
    keys = [str(key) for key in item]
    nearest = difflib.get_close_matches(name, keys, n=1)
    fix = f"Rename {nearest[0]!r} to {name!r}." if nearest else "Use the model's input names as keys."
    raise RelayqError(f"{where} has no value for the input {name!r}; it has {_listed(keys)}. {fix}")


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names)) or "nothing"


def as_array(value: Any, where: str) -> np.ndarray:
    """A NumPy view of an array, a nested list, or a PyTorch, TensorFlow or TVM tensor."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError) as error:
        raise RelayqError(f"{where} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise RelayqError(f"{where} holds {type(value).__name__} data of dtype {array.dtype}, not numbers.")
    return array


def convert(array: np.ndarray, dtype: Any, where: str) -> np.ndarray:
    """The array in the model's dtype. Floats may round; nothing else may change."""
    if array.dtype == np.uint8 and np.dtype(dtype).kind == "f" and array.max(initial=0) > 1:
        raise RelayqError(
            f"{where} holds uint8 values, but the model takes {np.dtype(dtype)}, so it may expect them "
            "scaled or normalized. Prepare them as in training, or if it takes 0 to 255, convert them with "
            ".astype('float32')."
        )
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C", copy=False)
    if result.dtype.kind == "f":
        # Minus infinity is how attention masks are written, so it passes.
        if not result.max(initial=0) < np.inf:
            found = "NaN" if np.isnan(result).any() else f"a value too large for {result.dtype}"
            raise RelayqError(f"{where} holds {found}. Remove or repair that sample.")
    elif array.dtype != result.dtype and not np.array_equal(array, result):
        raise RelayqError(f"{where} holds {array.dtype} values that the model's {result.dtype} cannot hold.")
    return result

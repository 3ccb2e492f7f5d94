"""The checks of a call's inputs, each with a message that names the input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.runtime.cuda.dlpack import GpuInput, is_on_gpu
from relayq.runtime.executor import Port
from relayq.runtime.manifest import Manifest

BAD_VALUE = "a NaN was to be rounded to 8 bits, an index was out of range, or an integer was divided by zero"
"""Why a kernel refuses to go on."""
BAD_SIZE = "the sizes do not fit the module"
"""How a module with open sizes starts its message when it refuses them."""


def in_order(ports: Sequence[Port], arrays: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    names = [port.name for port in ports]
    listed = f"The inputs are: {', '.join(map(repr, names)) or 'none'}."
    if len(arrays) > len(names):
        raise RelayqError(f"The module takes {len(names)} input(s), but got {len(arrays)}. {listed}")
    for name in named:
        if name not in names:
            raise RelayqError(f"The module has no input {name!r}. {listed}")
        if name in names[: len(arrays)]:
            raise RelayqError(f"Input {name!r} was given both by position and by name. {listed}")
    for name in names[len(arrays) :]:
        if name not in named:
            raise RelayqError(f"Input {name!r} is missing. {listed}")
    return (*arrays, *(named[name] for name in names[len(arrays) :]))


def checked(port: Port, value: Any) -> np.ndarray | GpuInput:
    array = GpuInput(port.name, value) if is_on_gpu(value) else np.asarray(value, order="C")
    if port.dtype is not None and array.dtype != port.dtype:
        raise RelayqError(
            f"Input {port.name!r} must be {port.dtype}, not {array.dtype}. "
            f"Convert it with .astype({port.dtype!r})."
        )
    if array.shape != port.shape and port.shape is not None:
        sizes = zip(port.shape, array.shape, strict=False)
        if array.ndim != len(port.shape) or any(size not in (None, given) for size, given in sizes):
            raise RelayqError(
                f"Input {port.name!r} must have shape {port.shape}, not {array.shape}. "
                "Reshape it, or compile the model for that shape."
            )
    return array


def bad_value_error(ports: Sequence[Port], arrays: Sequence[Any], manifest: Manifest) -> RelayqError:
    """For a call in which a kernel met a `BAD_VALUE`: blame the input that it came from, if one shows it."""
    on_host = {port.name: x for port, x in zip(ports, arrays, strict=True) if isinstance(x, np.ndarray)}
    for name, array in on_host.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            return RelayqError(
                f"Input {name!r} holds NaN, which 8 bits cannot represent. Repair that sample."
            )
    tables = {kernel["rows"] for kernel in manifest.kernels.values() if "rows" in kernel}
    for rows in sorted(tables, reverse=True):
        for name, array in on_host.items():
            if (
                array.dtype.kind == "i"
                and array.itemsize > 1
                and (outside := array[(array >= rows) | (array < -rows)]).size
            ):
                return RelayqError(
                    f"Input {name!r} holds the index {outside[0]}, but the model looks it up among {rows} "
                    f"(0 to {rows - 1}). Check that the input was made for this model."
                )
    names = ", ".join(repr(port.name) for port in ports)
    return RelayqError(f"On these values of {names}, {BAD_VALUE}. Check them against the float model.")


def bad_size_error(
    ports: Sequence[Port], arrays: Sequence[Any], manifest: Manifest, reason: str
) -> RelayqError:
    """For a call that a module with open sizes refused. `reason` is the module's, or TVM's."""
    shapes = {port.name: x.shape for port, x in zip(ports, arrays, strict=True)}
    first: dict[str, tuple[str, int]] = {}
    for name in filter(manifest.open_inputs.__contains__, shapes):
        for size, extent in zip(manifest.open_inputs[name]["sizes"], shapes[name], strict=True):
            other, expected = first.setdefault(size, (name, extent))
            if extent != expected:
                return RelayqError(
                    f"Input {other!r} has {size} = {expected}, but input {name!r} has {size} = {extent}. "
                    "They must agree."
                )
    given = ", ".join(f"{name!r} is {shape}" for name, shape in shapes.items())
    return RelayqError(f"The module refused these sizes: {reason.split(f'{BAD_SIZE}: ')[-1]}. Input {given}.")


def shapes_for(
    ports: Sequence[Port], manifest: Manifest, given: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    names = [port.name for port in ports]
    symbols = {
        size for each in manifest.open_inputs.values() for size in each["sizes"] if not size.isdecimal()
    }
    values: dict[str, int] = {}
    for name, shape in given.items():
        if name not in names and (name not in symbols or len(shape) != 1):
            known = ", ".join(map(repr, [*names, *sorted(symbols)]))
            raise RelayqError(
                f"A shape is given for {name!r}, but the module's inputs and sizes are {known}."
            )
        sizes = manifest.open_inputs.get(name, {}).get("sizes", ()) if name in names else [name]
        values.update((size, n) for size, n in zip(sizes, shape, strict=False) if size in symbols)
    typical = {
        name: tuple(values.get(size, n) for size, n in zip(each["sizes"], each["typical"], strict=True))
        for name, each in manifest.open_inputs.items()
        if name in names
    }
    return typical | {name: tuple(shape) for name, shape in given.items() if name in names}

"""The ranges file: a calibration as JSON, from which the same model is built again without the data.

It has one entry a line. Besides the ranges it holds what else came from the data: the guard's choice, the
bias corrections, and which weights were not rounded to nearest. The last two apply only to the codes they
were made for, so they are ignored for a layer whose range or options have changed. Ranges suit
only the weights that they were measured with, so the file also has a fingerprint of those.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.files import PathLike, atomic_write
from relayq.numerics import Range, Scheme
from relayq.quantizer.calibrate.activations import Dynamic, Rounding, Static, scheme_of
from relayq.quantizer.calibrate.decisions import Decisions
from relayq.quantizer.calibrate.network import Network, Place, QuantizedLayer
from relayq.quantizer.calibrate.weights import Weights, nearest, without_data

FORMAT = "relayq-ranges"
# The versions. In the second, `reorder_pools` has changed the network, so its layers read other tensors.
AS_WRITTEN, REORDERED = 1, 2
SECTIONS = ("layers", "stored", "rounding")

_RENEW = "Mend the file, or calibrate with save_ranges= to renew it."


def save(
    path: PathLike, network: Network, decisions: Decisions, reasons: dict[int, str], version: int
) -> None:
    """`network` is as annotated, and `reasons` has the layers that calibration left in float."""
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for key, layer in _keyed_layers(network):
        entry: dict[str, Any] = {"float": reasons[layer.order]} if layer.order in reasons else {}
        sections["layers"][key] = entry
        if layer.order in decisions.weight_only:
            entry["weight_only"] = True
        if layer.order not in reasons:
            entry["inputs"] = [_describe(rounding) for rounding in decisions.operands[layer.place]]
            if layer.place in decisions.firing:
                entry["firing"] = decisions.firing[layer.place]
            if layer.has_filters:
                sections["rounding"][key] = _describe_weights(layer, decisions)
    for key, place in _keyed_tensors(network):
        if place in decisions.stored:
            sections["stored"][key] = _describe(decisions.stored[place])
    text = f'{{"format": "{FORMAT}", "version": {version}, "weights": {_fingerprint(network)}'
    for section, entries in sections.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
        text += f',\n"{section}": {{\n{lines}\n}}'
    with atomic_write(path) as draft:
        draft.write_text(text + "}\n", "utf-8")


def version_of(path: PathLike) -> Any:
    return _read(path).get("version")


def load(path: PathLike, network: Network, version: int) -> tuple[Decisions, dict[int, str]]:
    """The decisions, and the layers to leave in float."""
    content = _read(path)
    if (found := content.get("version")) != version:
        raise RelayqError(
            f"The ranges in {path} have version {found}, and this model needs {version}. {_RENEW}"
        )
    decisions, reasons = Decisions(), {}
    shared: dict[tuple[Place, Scheme, str], Rounding] = {}
    for key, layer in _keyed_layers(network):
        if key not in content["layers"]:
            raise RelayqError(
                f"The ranges in {path} do not fit this model: it has no entry {key!r}. {_RENEW}"
            )
        with _blaming(path, key):
            entry = content["layers"][key]
            if "float" in entry:
                reasons[layer.order] = str(entry["float"])
                if entry.get("weight_only") and layer.has_filters:
                    decisions.weight_only[layer.order] = without_data(layer, None)
                continue
            decisions.operands[layer.place] = tuple(_operands(entry["inputs"], layer, network, shared))
            if "firing" in entry and layer.has_filters and layer.groups == 1:
                decisions.firing[layer.place] = _firing(entry["firing"], layer)
            if layer.weights is not None:
                decisions.weights[layer.place] = _weights(content["rounding"].get(key), layer, decisions)
    scheme = Scheme(network.config.nbit_input, signed=False)
    for key, place in _keyed_tensors(network):
        if key in content["stored"]:
            with _blaming(path, key):
                channels = network.tensors[place].channels
                decisions.stored[place] = _static(content["stored"][key], scheme, channels)
    with _blaming(path, "weights"):
        fits = _fits_weights(content, network, decisions)
    if not fits:
        raise RelayqError(
            f"The ranges in {path} were measured with other weights than this model has, and would clip or "
            "waste its values. Calibrate this model with save_ranges= to renew them."
        )
    return decisions, reasons


def _fingerprint(network: Network) -> list[float]:
    """Each layer's weights, summed under random signs.

    Unlike a hash, it forgives changes in the last place.
    """
    return [
        float(f"{_signature(layer.weights):.4f}") for layer in network.layers if layer.weights is not None
    ]


def _signature(weights: np.ndarray) -> float:
    values = weights.flat[:: max(weights.size // 4096, 1)].astype(np.float64)
    pattern = np.sign(np.sin(np.arange(1.0, len(values) + 1) ** 2))
    size = np.linalg.norm(values) or 1
    return float(values @ pattern / size + np.log(size))


def _fits_weights(content: dict[str, Any], network: Network, decisions: Decisions) -> bool:
    if "weights" in content:
        own = _fingerprint(network)
        return np.shape(content["weights"]) == (len(own),) and np.allclose(content["weights"], own, 0, 2e-3)
    # Files without a fingerprint have only the checksums. An edited range changes its own layer's, not all.
    entries = ((content["rounding"].get(key), layer) for key, layer in _keyed_layers(network))
    matches = [
        entry["checksum"] == _checksum(nearest(layer, decisions.data(layer)))
        for entry, layer in entries
        if entry and layer.place in decisions.operands
    ]
    return len(matches) < 2 or any(matches)


def _read(path: PathLike) -> dict[str, Any]:
    """The file's sections."""
    try:
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise RelayqError(f"Cannot read the ranges in {path}: {error.strerror}.") from error
    except ValueError as error:
        raise RelayqError(f"The ranges in {path} are not valid JSON ({error}). {_RENEW}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise RelayqError(f"{path} is not a ranges file. Calibrate with save_ranges= to make one.")
    if (version := content.get("version")) not in (AS_WRITTEN, REORDERED):
        known = f"{AS_WRITTEN} or {REORDERED}"
        raise RelayqError(f"The ranges in {path} have version {json.dumps(version)}, not {known}. {_RENEW}")
    sections = {"rounding": {}, **content}
    for name in SECTIONS:
        if not isinstance(sections.get(name), dict):
            raise RelayqError(f"The ranges in {path} have no section {name!r}. {_RENEW}")
    return sections


@contextmanager
def _blaming(path: PathLike, key: str) -> Iterator[None]:
    """People edit the file, so an error names the entry."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, zlib.error) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise RelayqError(f"The entry {key!r} of {path} is unusable: {cause}. {_RENEW}") from error


def _operands(
    inputs: list[Any],
    layer: QuantizedLayer,
    network: Network,
    shared: dict[tuple[Place, Scheme, str], Rounding],
) -> Iterator[Rounding]:
    """Layers that give one tensor the same range get the same object, and so share its 8-bit copy."""
    for operand, place in enumerate(layer.operands):
        described, scheme = inputs[operand], scheme_of(layer, operand)
        channels = network.tensors[place].channels if layer.has_filters else 1
        rounding = (
            Dynamic.of(layer, operand) if described == "dynamic" else _static(described, scheme, channels)
        )
        yield shared.setdefault((place, scheme, json.dumps(described)), rounding)


def _keyed_layers(network: Network) -> Iterator[tuple[str, QuantizedLayer]]:
    seen: Counter[str] = Counter()
    for layer in network.layers:
        yield _unique(f"{layer.order} {layer.info.name}", seen), layer


def _keyed_tensors(network: Network) -> Iterator[tuple[str, Place]]:
    seen: Counter[str] = Counter()
    for place, tensor in network.tensors.items():
        if tensor.producer and not tensor.readers:
            yield _unique(f"after {tensor.producer.order} {tensor.producer.name}", seen), place


def _unique(key: str, seen: Counter[str]) -> str:
    seen[key] += 1
    return key if seen[key] == 1 else f"{key} #{seen[key]}"


def _numbers(values: np.ndarray) -> Any:
    """With the fewest digits that give the same float32 back."""
    return np.asarray(values, np.float32).astype(str).astype(float).tolist()


def _finite(numbers: Any, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.array(numbers, np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"its {name} is not a finite number")
    return values


def _describe(rounding: Rounding) -> Any:
    if isinstance(rounding, Dynamic):
        return "dynamic"
    return {"low": _numbers(rounding.bounds.low), "high": _numbers(rounding.bounds.high)}


def _static(described: dict[str, Any], scheme: Scheme, channels: int) -> Static:
    bounds = Range(*np.broadcast_arrays(*(_finite(described[side], side) for side in ("low", "high"))))
    if bounds.low.shape not in ((), (channels,)):
        raise ValueError(f"a range for {channels} channels has {bounds.low.size} values")
    if (bounds.low > bounds.high).any():
        raise ValueError("a low is above its high")
    return Static(bounds, scheme)


def _firing(described: list[int], layer: QuantizedLayer) -> tuple[int, ...]:
    percents, channels = tuple(map(int, described)), layer.node.inputs[0].shape[-1]
    if len(percents) != channels or not all(0 <= percent <= 100 for percent in percents):
        raise ValueError(f"its firing is not {channels} numbers from 0 to 100")
    return percents


def _checksum(weights: Weights) -> int:
    return zlib.crc32(weights.codes.tobytes() + weights.scale.tobytes())


def _describe_weights(layer: QuantizedLayer, decisions: Decisions) -> dict[str, Any]:
    weights, plain = decisions.weights[layer.place], nearest(layer, decisions.data(layer))
    return {
        "checksum": _checksum(plain),
        "bias": None if weights.correction is None else _numbers(weights.correction),
        "steps": base64.b64encode(zlib.compress((weights.codes - plain.codes).tobytes(), 1)).decode(),
    }


def _weights(described: dict[str, Any] | None, layer: QuantizedLayer, decisions: Decisions) -> Weights:
    plain = nearest(layer, decisions.data(layer))
    if not described or described["checksum"] != _checksum(plain):
        return without_data(layer, decisions.data(layer))
    steps = np.frombuffer(zlib.decompress(base64.b64decode(described["steps"])), np.int8)
    bias = None if described["bias"] is None else _finite(described["bias"], "bias").reshape(len(plain.codes))
    return replace(plain, codes=plain.codes + steps.reshape(plain.codes.shape), correction=bias)

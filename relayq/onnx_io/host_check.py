"""Check a node that TVM's frontend imported against ONNX's reference, on made-up inputs.

The frontends give wrong values for a number of ops without failing, some only for certain attributes.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx

from relayq.graph import Graph, TensorType
from relayq.kernels.jit import Opaque, compile_graph
from relayq.onnx_io.protos import element_types, static_type

# The reference runs some ops in loops of Python, so large inputs are cut down if the op allows.
LARGE_INPUT, SMALL_EXTENT = 1 << 14, 12
# The integer inputs of these are places or counts, so only small ones that are not negative are valid.
_TAKE_PLACES = ("RoiAlign", "ReverseSequence", "MaxUnpool", "NegativeLogLikelihoodLoss", "TensorScatter")
# The bounds of the made-up integers, one pair for each case. A shift must be right beyond the type's width.
_INTEGERS = {**dict.fromkeys(_TAKE_PLACES, ((0, 0), (1, 1))), "BitShift": ((1, 5), (-70, 70))}
_ANY_INTEGERS = ((1, 5), (-5, 5), (0, 0))


class Mismatch(Exception):
    """Why TVM's version of a node cannot be used."""


def check_import(
    model: onnx.ModelProto, graph: Graph, lift: Callable[[onnx.ModelProto], Graph], opaque: Opaque
) -> None:
    """`graph` is what `lift` made of `model`, which has one node."""
    if _may_divide_by_zero(model.graph):
        raise Mismatch("TVM's division of this type would end the process at a divisor of zero")
    cases = []
    if any(node.size > LARGE_INPUT for node in graph.inputs):
        small = _cut_down(model)
        if cases := list(_cases(small)):
            model, graph = small, lift(small)
    if not (cases := cases or list(_cases(model))):
        raise Mismatch("relayq has no rule for it, and ONNX has no reference to check TVM's version against")
    run = compile_graph(graph, opaque)
    for inputs, expected in cases:
        found = run(*(inputs[node.name] for node in graph.inputs))
        if not all(map(_agree, found, expected)):
            raise Mismatch(
                "relayq has no rule for it, and TVM's version gives other values than ONNX defines"
            )


def _may_divide_by_zero(graph: onnx.GraphProto) -> bool:
    node = graph.node[0]
    if node.op_type not in ("Div", "Mod") or any("float" in dtype for dtype in element_types(graph)):
        return False
    constants = {tensor.name: tensor for tensor in graph.initializer}
    return node.input[1] not in constants or not onnx.numpy_helper.to_array(constants[node.input[1]]).all()


def _cut_down(model: onnx.ModelProto) -> onnx.ModelProto:
    small = onnx.ModelProto()
    small.CopyFrom(model)
    for value in small.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_value = min(dim.dim_value, SMALL_EXTENT)
    for value in small.graph.output:
        value.type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(small)


def _cases(model: onnx.ModelProto) -> Iterator[tuple[dict[str, np.ndarray], Sequence[np.ndarray]]]:
    """Inputs that the reference accepts, with its results."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and plain CNNs have no use for it

    op, rng = model.graph.node[0].op_type, np.random.default_rng(0)
    types = {value.name: tensor for value in model.graph.input if (tensor := static_type(value))}
    for low, high in _INTEGERS.get(op, _ANY_INTEGERS):
        inputs = {name: _made_up(tensor, rng, low, high) for name, tensor in types.items()}
        if op == "RoiAlign" and "x1" in inputs:
            inputs["x1"] = np.sort(np.abs(inputs["x1"]) * 3)  # Boxes end after they start.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # It raises all kinds.
            results = ReferenceEvaluator(model).run(None, {name: x.copy() for name, x in inputs.items()})
            yield inputs, list(map(np.asarray, results))


def _made_up(tensor: TensorType, rng: np.random.Generator, low: int, high: int) -> np.ndarray:
    """Integers lie from `low` to `high`. Floats are positive if those are, since some ops take no others."""
    if tensor.dtype == "bool":
        return np.asarray(rng.random(tensor.shape) < 0.5 if low else np.zeros(tensor.shape, bool))
    if "float" not in tensor.dtype:
        whole = rng.integers(low, high + 1, tensor.shape)
        return np.asarray(np.abs(whole) if tensor.dtype.startswith("u") else whole).astype(tensor.dtype)
    values = rng.standard_normal(tensor.shape) * (3 if low < 0 else 1)
    return np.asarray(np.abs(values) if low > 0 else values).astype(tensor.dtype)


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.size != expected.size:
        return False
    found, expected = np.ravel(found), expected.ravel()
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    finite = np.isfinite(expected)
    tolerance = 1e-2 if expected.dtype == "float16" else 1e-3
    typical = np.abs(expected[finite], dtype="float64").mean() if finite.any() else 0
    return np.allclose(found[finite], expected[finite], rtol=tolerance, atol=tolerance * typical / 10)

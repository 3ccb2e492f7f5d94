"""Small ONNX models with seeded weights, ONNX's own operator cases, and ONNX Runtime as the judge of both."""

import functools
import importlib
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

onnxruntime = pytest.importorskip("onnxruntime")  # The packed GPU benchmark has no room for it.


class Net:
    """`net.Relu(x)` adds a node and returns its result's name. Arrays among the inputs are constants."""

    def __init__(self, opset=17, dtype="float32", prefix=""):
        """A `prefix` keeps the names and the weights of a body apart from those around it."""
        self.opset, self.dtype, self.prefix = opset, dtype, prefix
        self.rng = np.random.default_rng(sum(prefix.encode()))
        self.inputs, self.nodes, self.initializers = [], [], []

    def input(self, *shape, dtype=None, name=None):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(
            helper.make_tensor_value_info(name or f"{self.prefix}x{len(self.inputs)}", element, shape)
        )
        return self.inputs[-1].name

    def weights(self, *shape, depth=None):
        """Scaled so that a sum of `depth` products keeps the size of its inputs, and exact in float16."""
        values = self.rng.standard_normal(shape) / np.sqrt(depth or np.prod(shape[1:]))
        return values.astype("float16").astype(self.dtype)

    def conv(self, x, channels, filters, *size, **attrs):
        weights = self.weights(filters, channels // attrs.get("group", 1), *size)
        return self.Conv(x, weights, self.weights(filters, depth=25), **attrs)

    def dense(self, x, depth, filters):
        return self.Add(
            self.MatMul(x, self.weights(depth, filters, depth=depth)), self.weights(filters, depth=25)
        )

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)

        def add(*inputs, outputs=1, **attrs):
            name = f"{self.prefix}{op.lower()}{len(self.nodes)}"
            results = [f"{name}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op, list(map(self._name, inputs)), results, name, **attrs))
            return results[0] if outputs == 1 else results

        return add

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype == "float64" else array
        self.initializers.append(numpy_helper.from_array(array, f"{self.prefix}w{len(self.initializers)}"))
        return self.initializers[-1].name

    def graph(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, "net", self.inputs, results, self.initializers)

    def model(self, *outputs):
        model = helper.make_model_gen_version(
            self.graph(*outputs), opset_imports=[helper.make_opsetid("", self.opset)]
        )
        model.opset_import.extend(
            helper.make_opsetid(x, 1) for x in {node.domain for node in self.nodes} if x
        )
        model.ir_version = max(model.ir_version, 4)
        return onnx.shape_inference.infer_shapes(model)


def random_feeds(model, count=1, seed=1):
    """Normal floats, integers from 1 to 4, and bools, for a model whose symbolic dimensions are 1."""
    rng = np.random.default_rng(seed)

    def draw(value):
        shape = [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if dtype.kind == "f":
            return rng.standard_normal(shape).astype(dtype)
        return rng.integers(*((0, 2) if dtype.kind == "b" else (1, 5)), shape).astype(dtype)

    return [{value.name: draw(value) for value in model.graph.input} for _ in range(count)]


def run_onnxruntime(model, feeds, optimize=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def relative_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.astype("float64"), expected.astype("float64")
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


@functools.cache
def operator_cases(op):
    """ONNX's cases for an op, by name: the model with only its first input left, feeds, and results."""
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node.__name__}.{op.lower()}")  # importing makes the cases
    cases = {}
    for case in node._NodeTestCases:
        if [each.op_type for each in case.model.graph.node] == [op] and "expanded" not in case.name:
            model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
            model.CopyFrom(case.model)
            for value, array in zip(model.graph.input[1:], inputs[1:], strict=True):
                model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
            del model.graph.input[1:]
            cases[case.name] = model, {model.graph.input[0].name: inputs[0]}, list(map(np.asarray, outputs))
    return cases

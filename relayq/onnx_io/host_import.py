"""A node that relayq has no rule for, by way of the host's own frontend. So are casts from and to bool."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import onnx
from onnx import helper, numpy_helper

from relayq.errors import RelayqError
from relayq.graph import Graph, Node, sizes
from relayq.graph import build as b
from relayq.graph.node import is_plain
from relayq.onnx_io.call import WIDENED, element_type
from relayq.onnx_io.host_check import Mismatch, check_import
from relayq.onnx_io.protos import (
    bodies,
    dimensions,
    element_types,
    in_place,
    rename,
    static_type,
)
from relayq.onnx_io.refusals import Unsupported, no_rule

RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")
KEEPING_SHAPE = (
    *("Cast", "Pow", "Mod", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"),
    *("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
)


class Frontend(Protocol):
    """What imports a node that has no rule here. A host is one."""

    def lift_onnx(self, model: onnx.ModelProto) -> Graph:
        """A model of one node, keeping the names of its inputs."""

    def compile_opaque(self, node: Node) -> Callable[..., Any]: ...

    def onnx_ops(self) -> Collection[str]: ...


class HostImporter:
    def __init__(
        self, frontend: Frontend | None, opsets: Mapping[str, int], ir_version: int, takes_open_sizes: bool
    ) -> None:
        self.frontend, self.opsets, self.takes_open_sizes = frontend, opsets, takes_open_sizes
        self.ir_version = max(ir_version, 4)  # before 4, initializers had to be inputs too
        self.imported: dict[bytes, Graph] = {}
        self.widened: dict[Node, Node] = {}

    def model_of(
        self, proto: onnx.NodeProto, used: Mapping[str, Node]
    ) -> tuple[onnx.ModelProto, dict[str, Node]]:
        """A model of this one node, and its inputs. Names are plain, so that like nodes give equal models."""
        names = {each: f"x{i}" for i, each in enumerate(used)}
        names.update((each, f"y{i}") for i, each in enumerate(proto.output) if each)
        node = onnx.NodeProto()
        node.CopyFrom(proto)
        node.name = node.doc_string = ""
        rename(node, names)
        inputs = {names[each]: x for each, x in used.items() if not x.is_const}
        types = {
            names[each]: helper.make_tensor_value_info(
                names[each], element_type(x.dtype), dimensions(x.shape)
            )
            for each, x in used.items()
        }
        graph = helper.make_graph(
            [node],
            "node",
            [types.pop(each) for each in inputs],
            [helper.make_empty_tensor_value_info(each) for each in node.output if each],
            [numpy_helper.from_array(x.value, names[each]) for each, x in used.items() if x.is_const],
            value_info=list(types.values()),
        )
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.ir_version)
        return onnx.shape_inference.infer_shapes(model), inputs

    def read(self, proto: onnx.NodeProto, used: Mapping[str, Node], name: str) -> list[Node]:
        if self.frontend is None:
            raise RelayqError(f"Node {name!r} is a {proto.op_type} that only TVM's own frontend can import.")
        if any(x.is_open for x in used.values()):
            return self._read_open(proto, used, name)
        model, inputs = self.model_of(proto, used)
        declared = [static_type(value) for value in model.graph.output]
        # The frontends mix float32 constants into float16 arithmetic. A subgraph states its own types.
        if any(each and each.dtype == "float16" for each in declared) and not bodies(proto):
            wide = {each: self.widen(x) if x.dtype == "float16" else x for each, x in used.items()}
            model, inputs = self.model_of(proto, wide)
        key = model.SerializeToString()
        if key not in self.imported:
            self.imported[key] = self._import_checked(model, name)
        graph = self.imported[key].rewrite(lambda old, new: inputs[old.name] if old.op == "input" else new)
        assert len(declared) == len(graph.outputs), "TVM's frontend gives another number of results"
        results = []
        for node, wanted in zip(graph.outputs, declared, strict=True):
            assert wanted is None or wanted.size == node.size, (
                f"TVM's frontend gives a result of shape {node.shape}"
            )
            results.append(b.cast(b.reshape(node, wanted.shape), wanted.dtype) if wanted else node)
        return in_place(proto, results)

    def _read_open(self, proto: onnx.NodeProto, used: Mapping[str, Node], name: str) -> list[Node]:
        """Only an op that keeps its operands' shape can go: the host would not say what another gives."""
        assert self.frontend
        if proto.op_type not in KEEPING_SHAPE or not self.takes_open_sizes:
            reason = f"{no_rule(proto.op_type)}, and TVM's version cannot take open sizes"
            raise Unsupported(name, proto.op_type, f"{reason}. Fix them with --shape (`shapes` in Python)")
        shape = b.common_shape(*(x.shape for x in used.values()))
        small = {
            each: x
            if x.is_const
            else b.placeholder("", [3 if sizes.is_open(n) else n for n in x.shape], x.dtype)
            for each, x in used.items()
        }
        (checked,) = self.read(proto, small, name)
        model, inputs = self.model_of(proto, {each: b.conformed(x, shape) for each, x in used.items()})
        for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
            for axis, extent in enumerate(value.type.tensor_type.shape.dim):
                if extent.dim_param:  # A frontend would try to parse a size that is worked out from others.
                    extent.dim_param = f"extent{axis}"
        graph = self.frontend.lift_onnx(model)
        declared = [*(x.shape for x in graph.inputs), graph.outputs[0].shape]
        graph = graph.at(sizes.bind(declared, [*(inputs[x.name].shape for x in graph.inputs), shape]))
        (result,) = graph.rewrite(lambda old, new: inputs[old.name] if old.op == "input" else new).outputs
        return [b.cast(result, checked.dtype)]

    def _import_checked(self, model: onnx.ModelProto, name: str) -> Graph:
        assert self.frontend
        op = model.graph.node[0].op_type

        def refusal(reason: object) -> RelayqError:
            return Unsupported(name, op, f"{reason}. Export the model without it")

        if op.startswith(RANDOM_OPS) or op == "Dropout":
            raise refusal("relayq draws random numbers only in float32 and float16, and not for training")
        if odd := [dtype for dtype in element_types(model.graph) if not is_plain(dtype)]:
            raise refusal(f"relayq has no arithmetic on {odd[0]}")
        try:
            graph = self.frontend.lift_onnx(model)
            if any(node.type is None or node.is_open for node in graph.outputs):
                raise refusal(f"{no_rule(op)}, and TVM does not say what shape it gives")
            if not any("model" in node.attrs for node in graph.nodes):  # unless it is still the ONNX node
                check_import(model, graph, self.frontend.lift_onnx, self.frontend.compile_opaque)
        except RelayqError:
            raise
        except Mismatch as mismatch:
            raise refusal(mismatch) from None
        except Exception as error:  # The frontends and their compilers raise all kinds.
            raise refusal(f"{no_rule(op)}, and TVM cannot compile it") from error
        return graph

    def widen(self, x: Node) -> Node:
        if x.dtype not in WIDENED:
            return x
        if x not in self.widened:
            if x.op == "cast" and x.inputs[0].dtype == "float32":
                self.widened[x] = x.inputs[0]
            elif x.is_const:
                self.widened[x] = b.const(x.value, "float32", x.name)
            else:
                self.widened[x] = self._cast(x, "float32") if x.dtype == "bool" else b.cast(x, "float32")
        return self.widened[x]

    def stored(self, x: Node) -> Node:
        """`x` as a host can read it: a bool that rules kept as 0 or 1 is made a real one."""
        return self._cast(x.inputs[0], "bool") if x.op == "cast" and x.dtype == "bool" else x

    def _cast(self, x: Node, dtype: str) -> Node:
        cast = helper.make_node("Cast", ["x"], ["y"], to=element_type(dtype))
        return self.read(cast, {"x": x}, "cast")[0]

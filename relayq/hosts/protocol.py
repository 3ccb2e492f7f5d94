"""What a host provides. `relay/host.py` and `relax/host.py` are the two modules that do."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from relayq.graph import Graph, Node, TensorType


class Host(Protocol):
    def lift(self, mod: Any, params: Any = None) -> Graph:
        """The module's main function as a graph, with `params` as constants. `mod` is left as it is."""

    def lower(self, graph: Graph, stock: bool = False) -> Any:
        """An IRModule that TVM builds for any target. It lifts back to the same graph, unless it is to have
        only TVM's `stock` ops.
        """

    def lower_stages(self, whole: Graph, stages: Mapping[str, Graph]) -> Any:
        """An IRModule with a function for each stage of `whole`, and a main function that chains them."""

    def float_marker(self, op: str, expression: Any) -> Any:
        """A "float_begin" or "float_end" around an expression of a module that is being written."""

    def type_of(self, expression: Any) -> TensorType | None:
        """The type of an expression of a module that is being written. None unless it is a static tensor."""

    def inline(self, graph: Graph, operands: Sequence[Any]) -> list[Any]:
        """The graph's outputs as expressions, given such expressions for its inputs."""

    def lift_onnx(self, model: Any) -> Graph:
        """A `ModelProto`, converted by the host's own frontend. Initializers become constants."""

    def onnx_ops(self) -> Collection[str]:
        """Those that its frontend has a conversion for."""

    def compile_opaque(self, node: Node) -> Callable[..., Any]:
        """An opaque node as a function of its inputs' values: arrays, or tuples of them."""

    def build(self, graph: Graph, target: Any) -> Any:
        """The host's own compiled object, which has `export_library`."""

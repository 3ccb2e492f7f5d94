"""PyTorch's `ExportedProgram`, by way of TVM's frontend. A layer is named after its module."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relayq.errors import RelayqError
from relayq.graph import Graph, Node


def is_program(model: Any) -> bool:
    return type(model).__name__ == "ExportedProgram"


def lift_program(program: Any, lift: Callable[[Any, Any], Graph]) -> Graph:
    from tvm.relax.frontend.torch import from_exported_program

    try:
        mod = from_exported_program(program, keep_params_as_input=True, unwrap_unit_return_tuple=True)
    except Exception as error:  # The frontend raises all kinds.
        reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
        raise RelayqError(
            f"TVM's PyTorch frontend cannot import this program ({reason}). Export it to ONNX."
        ) from error
    paths, taken = program.graph_signature.inputs_to_parameters, {str(x.name) for x in mod["main"].params}
    weights = {
        name: program.state_dict[path].detach().cpu().numpy() for name, path in paths.items() if name in taken
    }
    modules = {name.removesuffix("_weight"): path.removesuffix(".weight") for name, path in paths.items()}

    def named(_: Node, node: Node) -> Node:
        is_named = node.info and node.info.name in modules
        return (
            node.with_attrs(info=replace(node.info, name=modules[node.info.name]))
            if node.info and is_named
            else node
        )

    return lift(mod, weights).rewrite(named)

"""What the user is told of ops that cannot be compiled: all of them at once, as far as that can be known."""

from collections.abc import Collection, Iterator

import onnx

from relayq.errors import RelayqError
from relayq.onnx_io.call import RULES
from relayq.onnx_io.control_flow import MOST_TURNS, READERS
from relayq.onnx_io.protos import bodies, domain_of, live_nodes, schema_of

_WITHOUT_RULES = ("Constant", *READERS)


class Unsupported(RelayqError):
    def __init__(self, name: str, op: str, reason: str) -> None:
        super().__init__(f"Node {name!r} ({op}) is not supported: {reason}.")
        self.op = op


def no_rule(op: str) -> str:
    if op in ("Loop", "Scan"):
        return (
            f"a loop with no fixed limit of at most {MOST_TURNS} turns must keep its sizes at every turn, "
            "hold only ops that relayq computes itself and no random numbers, and have a limit if it stacks "
            "a result"
        )
    has_rule = any(name.rpartition(".")[2] == op for name in RULES)
    return (
        "relayq's rule for it does not cover these types or options"
        if has_rule
        else "relayq has no rule for it"
    )


def with_other_unknown_ops(
    first: Unsupported, model: onnx.ModelProto, of_host: Collection[str]
) -> RelayqError:
    opsets = {domain_of(entry.domain): entry.version for entry in model.opset_import}

    def is_known(proto: onnx.NodeProto) -> bool:
        op, domain = proto.op_type, domain_of(proto.domain)
        schema = schema_of(op, domain, opsets.get(domain, 1))
        is_function = schema and (schema.has_function or schema.has_context_dependent_function)
        is_imported = schema and op in of_host
        return (
            bool(is_function or is_imported) or op in _WITHOUT_RULES or f"{domain}.{op}".lstrip(".") in RULES
        )

    others = sorted({x.op_type for x in _variable_nodes(model.graph) if not is_known(x)} - {first.op})
    return RelayqError(
        f"{first} These ops are not supported either: {', '.join(others)}." if others else str(first)
    )


def _variable_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """ONNX itself computes those on constants."""
    constants = {"", *(tensor.name for tensor in graph.initializer)}
    for proto in live_nodes(graph)[0]:
        if constants.issuperset(proto.input) and not bodies(proto):
            constants.update(proto.output)
        else:
            yield proto
        for body in bodies(proto):
            yield from _variable_nodes(body)

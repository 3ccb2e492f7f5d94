"""Rules write another framework's ops in primitives. TVM's ops have one table of them, and ONNX's another.

A rule takes a call and returns its value. For a use of its op that it does not cover, it raises `Declined`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


class Declined(Exception):
    """The call is left to TVM."""


@dataclass(frozen=True)
class Rule:
    """A rule computes in float32: float16 operands are widened for it, and its results are narrowed.

    For TVM's ops, it is tried only on `dtypes`, and TVM says what type the result has. For ONNX's, `result`
    is the input whose type the results have, or that type, or None if the rule sees to it. ONNX evaluates an
    op on constants itself, unless the rule is `always` used.
    """

    convert: Callable[[Any], Any]
    dtypes: Sequence[str] = ("float32", "float16")
    result: int | str | None = 0
    always: bool = False

    def apply(self, call: Any) -> Any:
        """The call's value, or None if the rule declines."""
        try:
            return self.convert(call)
        except Declined:
            return None


class RuleTable(dict[str, Rule]):
    def rule[Convert: Callable[..., Any]](self, *ops: str, **options: Any) -> Callable[[Convert], Convert]:
        """A decorator that makes a function the rule for these ops. The `options` are those of `Rule`."""

        def register(convert: Convert) -> Convert:
            self.update(dict.fromkeys(ops, Rule(convert, **options)))
            return convert

        return register

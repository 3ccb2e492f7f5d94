"""Python 3.14 dropped `ast.Num`, `ast.Str` and `ast.NameConstant`, which two parts of TVM 0.19 use.

One parses the "hybrid scripts" that shape functions and some ops are written in. The other is imported by
`tvm.relay.testing`. Python's own `ast` is left as it is, since other libraries look whether it has the names.
"""

import ast
import builtins
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

import tvm
from tvm.te.hybrid import parser, utils

_CONVERTER = "tvm.relay.testing.py_converter"
_AST_WITH_OLD_NAMES = SimpleNamespace(
    **vars(ast), Num=ast.Constant, Str=ast.Constant, NameConstant=ast.Constant
)


def register() -> None:
    parser.HybridParser.visit_Constant = _literal
    utils.is_docstring = _is_docstring
    sys.meta_path.insert(0, _ConverterFinder())


def _literal(_parser: Any, node: ast.Constant) -> Any:
    """Numbers are int32 or float32."""
    return node.value if isinstance(node.value, str) else tvm.tir.const(node.value)


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


class _ConverterFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _CONVERTER else None
        if spec and spec.origin:
            spec.loader = _ConverterLoader(name, spec.origin)
        return spec


class _ConverterLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


def _import(name: str, *arguments: Any) -> Any:
    return _AST_WITH_OLD_NAMES if name == "ast" else builtins.__import__(name, *arguments)

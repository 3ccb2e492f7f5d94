"""Have a module's functions ask the CPU what it can run, before they run any instruction that it may lack.

This wraps TVM's LLVM backend, so it holds for stock builds too. For several generations of CPU, every
function is compiled once for each, and one for the plainest CPU calls the best that fits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tvm

from relayq.hosts import target as targets
from relayq.kernels import tir
from relayq.kernels.cpu.features import fixed_generation, found_generation
from relayq.kernels.kernel import GENERATION
from relayq.kernels.tir import Stmt, T

_BUILDER = "target.build.llvm"
# A compiled Relax VM finds the kernels only in its own object file, so it stays with the dispatchers.
_VM_CODE = "__vmtir__"

_generations: ContextVar[Sequence[Any]] = ContextVar("relayq_generations", default=())


@contextmanager
def for_generations(best_first: Sequence[Any]) -> Iterator[None]:
    """Builds within the block are for all these targets."""
    token = _generations.set(best_first if len(best_first) > 1 else ())
    try:
        yield
    finally:
        _generations.reset(token)


def current_generations() -> Sequence[Any]:
    """Empty in a build for one target."""
    return _generations.get()


def register(get_function: Callable[[str], Any], set_function: Callable[..., Any]) -> None:
    build = get_function(_BUILDER)

    def build_checked(mod: Any, target: Any) -> Any:
        if not any("relayq_cpu" in name.name_hint for name in mod.get_global_vars()):
            return build(mod, target)
        if generations := current_generations():
            return _dispatching(build, mod, generations)
        return build(_checked(mod, target) if targets.can_ask_cpu(target) else mod, target)

    set_function(_BUILDER, build_checked, override=True)


def _checked(mod: Any, target: Any) -> Any:
    """The work is outlined, so that none of its instructions are moved before the check or after it."""

    def change(function: Any, symbol: str) -> Any:
        refusal = T.IfThenElse(T.call_extern("int32", GENERATION) < 0, _refusal([target]), None)
        return function.with_body(T.SeqStmt([refusal, tir.outlined(function.body, f"{symbol}_checked")]))

    return _changed(mod, change, _asking([target]))


def _dispatching(build: Callable[[Any, Any], Any], mod: Any, generations: Sequence[Any]) -> Any:
    def dispatcher(function: Any, symbol: str) -> Any:
        if _VM_CODE in symbol:
            return function
        body = _refusal(generations)
        for number in range(1, len(generations) + 1):
            call = T.call_extern("int32", f"{symbol}_for{number}", *function.params)
            run = T.IfThenElse(call != 0, T.Evaluate(T.tvm_throw_last_error()), None)
            body = T.IfThenElse(T.EQ(T.call_extern("int32", GENERATION), number), run, body)
        return function.with_body(body)

    plainest = tvm.target.Target({"kind": "llvm", "mtriple": targets.triple(generations[0])})
    whole = build(_changed(mod, dispatcher, _asking(generations)), plainest)
    kernels = tvm.IRModule(
        {name: f for name, f in mod.functions_items() if _VM_CODE not in name.name_hint}, attrs=mod.attrs
    )
    for number, target in enumerate(generations, 1):

        def renamed(function: Any, symbol: str, number: int = number) -> Any:
            return function.with_attr("global_symbol", f"{symbol}_for{number}").without_attr(tir.IS_ENTRY)

        whole.import_module(build(_changed(kernels, renamed, fixed_generation(number)), target))
    return whole


def _changed(mod: Any, change: Callable[[Any, str], Any], llvm_source: str) -> Any:
    """The module with each public function changed, and with LLVM IR for them to call."""
    functions = dict(mod.functions_items())
    public = [name for name, function in functions.items() if "global_symbol" in function.attrs]
    for name in public:
        functions[name] = change(functions[name], str(functions[name].attrs["global_symbol"]))
    first = functions[public[0]]
    functions[public[0]] = first.with_body(tir.with_llvm(first.body, llvm_source))
    return tvm.IRModule(functions, attrs=mod.attrs)


def _asking(generations: Sequence[Any]) -> str:
    is_x86 = targets.triple(generations[0]).startswith("x86_64")
    return found_generation(list(map(targets.cpu_flags, generations)), is_x86)


def _refusal(generations: Sequence[Any]) -> Stmt:
    flags = ", ".join(targets.cpu_flags(generations[-1]))
    return tir.raised(f"This CPU lacks some of the instructions that the module was compiled for: {flags}.")

"""`relayq bench`: how long a module takes, as a whole and kernel by kernel."""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from relayq import hosts
from relayq.errors import RelayqError
from relayq.graph.state import TOKENS
from relayq.report import text
from relayq.runtime.model import Model, load
from relayq.runtime.timing import made_up_inputs

_LEAST_RUNS = 3
_PROMPT = 256


def run(args: Namespace) -> None:
    model = load(args.module, args.threads)
    if _is_decoder(model) and not (args.shape or args.layers):
        _time_stream(model, args)
        return
    if not all(isinstance(n, int) for _, shape in args.shape for n in shape):
        raise RelayqError("bench times one size, so --shape takes no bounds here.")
    shapes = model.shapes(dict(args.shape))
    if args.layers and any(shapes[name] != typical for name, typical in model.shapes().items()):
        raise RelayqError("--layers times the sizes that the module was planned for. Leave out --shape.")
    result = {"device": model.device, "threads": model.threads, **latency(model, args.time, shapes)}
    result |= {"shapes": shapes} if shapes else {}
    if args.layers:
        rounds = int(np.clip(1e3 * args.time / result["median_ms"], 1, 200))
        result["kernels"] = _kernel_rows(model, rounds)
    if args.json:
        print(json.dumps(result, indent=2))
        return
    if args.layers:
        print(_kernel_table(result["kernels"]), end="\n\n")
    for name, shape in shapes.items():
        print(text.printable(f"{name}: {text.shape(shape)}"))
    print(
        "{median_ms:.3f} ms a call (median of {runs}; fastest {min_ms:.3f}, 90% within {p90_ms:.3f}) "
        "on {where}.".format(where=_where(model), **result)
    )


def _is_decoder(model: Model) -> bool:
    return (
        model.has_state
        and any(port.name == TOKENS for port in model.stream().inputs)
        and bool(model.stream().capacity)
    )


def _time_stream(model: Model, args: Namespace) -> None:
    """A prompt, and then single tokens after it."""
    stream = model.stream()
    count = min(_PROMPT, (stream.capacity or 0) - 1) or 1
    given: dict[str, Any] = dict(
        zip((x.name for x in stream.inputs), made_up_inputs(stream.inputs, model.shapes()), strict=True)
    )
    given = {
        name: np.repeat(x[:, :1], count, 1) if name == TOKENS or not x.size else x
        for name, x in given.items()
    }

    def after(past: int, tokens: int) -> None:
        stream.cut(past)
        stream(**given | {TOKENS: given[TOKENS][:, :tokens]})

    prompt = _timed(partial(after, 0, count), args.time / 2)
    result = {
        "device": model.device,
        "threads": model.threads,
        **_timed(partial(after, count, 1), args.time / 2),
    }
    result |= {"prompt_tokens": count, "prompt_ms": prompt["median_ms"]}
    rates = 1e3 * count / prompt["median_ms"], 1e3 / result["median_ms"]
    sentence = "{:,.0f} tokens a second in a prompt of {}, and {:,.0f} after it, on {}."
    print(
        json.dumps(result, indent=2)
        if args.json
        else sentence.format(rates[0], count, rates[1], _where(model))
    )


def _where(model: Model) -> str:
    return "the GPU, copies included" if model.device == "cuda" else f"{model.threads} CPU thread(s)"


def latency(
    model: Model, seconds: float, shapes: Mapping[str, Sequence[int]] | None = None
) -> dict[str, Any]:
    """NumPy in to NumPy out."""
    return _timed(partial(model, *made_up_inputs(model.inputs, shapes or model.shapes())), seconds)


def _timed(call: Callable[[], Any], seconds: float) -> dict[str, Any]:
    """The first call is not counted."""
    times: list[float] = []
    call()
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < _LEAST_RUNS:
        call()
        times.append(time.perf_counter() - start)
    least, median, most = (1e3 * np.percentile(times, [0, 50, 90])).tolist()
    return {"runs": len(times), "median_ms": median, "min_ms": least, "p90_ms": most}


def _kernel_rows(model: Model, rounds: int) -> list[dict[str, Any]]:
    rows = [asdict(kernel) for kernel in model.time_kernels(rounds)]
    if model.device == "cpu":
        hosts.current()
        from relayq.cli.limits import compute_seconds, copy_seconds

        for row in rows:
            row["compute_limit_seconds"] = compute_seconds(row["macs"], row["precision"]) / model.threads
            row["memory_limit_seconds"] = copy_seconds(row["bytes"]) / model.threads
    return rows


def _kernel_table(rows: list[dict[str, Any]]) -> str:
    """`of limit` is the larger limit over the time, and `gap` the time that is lost to it."""

    def cells(parts: list[dict[str, Any]]) -> list[str]:
        spent = sum(row["seconds"] for row in parts)
        limits = np.array(
            [[row.get(f"{kind}_limit_seconds", 0) for kind in ("compute", "memory")] for row in parts]
        )
        least = limits.max(axis=1).sum()
        return [
            text.count(macs) if (macs := sum(row["macs"] for row in parts)) else "",
            text.count(sum(row["bytes"] for row in parts)),
            *(f"{1e6 * seconds:.1f}" if seconds else "" for seconds in (spent, *limits.sum(axis=0))),
            *((f"{least / spent:.0%}", f"{1e6 * (spent - least):.1f}") if least else ("", "")),
        ]

    if not rows:
        return "The module has no relayq kernels."
    figures = ("MACs", "bytes", "time us", "compute us", "memory us", "of limit", "gap us")
    lines = [[row["layer"], row["kernel"], text.shape(row["shape"]), *cells([row])] for row in rows]
    for name in sorted({row["kernel"] for row in rows}):
        lines.append(["all", name, "", *cells([row for row in rows if row["kernel"] == name])])
    lines.append(["all", "", "", *cells(rows)])
    return text.table(("layer", "kernel", "result", *figures), lines, numeric=figures)

"""Fuses and schedules the ops that relayq leaves to TVM, which on a CPU would run as plain scalar loops."""

import math
from typing import Any

import tvm
from tvm import relax, s_tir
from tvm.s_tir import dlight

_OPAQUE_PATTERN = 8
_LANES = 16
_PARALLEL_WORK = 2**14  # Waking the workers costs more than fewer iterations than these take.


def prepare(mod: Any, target: Any, threaded: bool = True) -> Any:
    """Do to the stock ops of a module what TVM's default pipeline leaves out."""
    passes = [
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        relax.transform.LegalizeOps(skip_ops=["relax.relayq.plan"]),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
    ]
    with target:
        mod = tvm.transform.Sequential(passes)(mod)
        if "gpu" in target.keys:  # dlight's rules for reductions fail on some that are fused.
            return dlight.ApplyDefaultSchedule(dlight.gpu.Matmul(), dlight.gpu.Fallback())(mod)
    for name, function in scheduled_functions(mod, threaded).items():
        mod[name] = function
    return mod


def scheduled_functions(mod: Any, threaded: bool = True) -> dict[Any, Any]:
    """Each TIR function that had no schedule, vectorized and threaded for a CPU."""
    return {
        name: finished(_schedule(function, threaded))
        for name, function in mod.functions_items()
        if isinstance(function, tvm.tirx.PrimFunc) and "tirx.is_scheduled" not in function.attrs
    }


def finished(function: Any) -> Any:
    """Tell later passes to neither fuse nor schedule a function."""
    return function.with_attr({"op_pattern": _OPAQUE_PATTERN, "tirx.is_scheduled": True})


def _schedule(function: Any, threaded: bool) -> Any:
    try:
        schedule = s_tir.Schedule(function)
        blocks = dlight.normalize_prim_func(schedule)
        if blocks is None:
            return function
        for block in dlight.try_inline_contiguous_spatial(schedule, blocks):
            _schedule_block(schedule, block, threaded)
    except s_tir.ScheduleError:  # Its loops are written by hand, or one iteration depends on another.
        return function
    return schedule.mod["main"]


def _schedule_block(schedule: Any, block: Any, threaded: bool) -> None:
    """Threads share the outer spatial loops, and the innermost loop is a vector."""
    loops = schedule.get_loops(block.block_rv)
    if len(loops) != len(block.iters):
        return
    spatial = [loop for loop, each in zip(loops, block.iters, strict=True) if each.kind == "S"]
    reduced = [loop for loop, each in zip(loops, block.iters, strict=True) if each.kind == "R"]
    if not spatial or len(spatial) + len(reduced) < len(loops):
        return
    extents = [getattr(schedule.get(loop).extent, "value", math.inf) for loop in loops]
    width = getattr(schedule.get(spatial[-1]).extent, "value", 1)
    lanes = next(n for n in (_LANES, 8, 4, 2, 1) if width % n == 0)
    spatial[-1], vector = schedule.split(spatial[-1], [None, lanes])
    schedule.reorder(*spatial, *reduced, vector)
    if threaded and math.prod(extents) >= _PARALLEL_WORK:
        schedule.parallel(schedule.fuse(*spatial))
    if lanes > 1:
        schedule.vectorize(vector)

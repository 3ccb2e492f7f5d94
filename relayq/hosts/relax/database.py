"""Tuning records in a MetaSchedule database.

MetaSchedule cannot analyse a kernel of low-level TIR. So a workload is a trivial function that carries the
kernel's description, and a trace annotates it with the knobs' values.
"""

import functools
from typing import Any

import tvm
from tvm import s_tir, te
from tvm.s_tir import meta_schedule as ms

from relayq.kernels.kernel import Kernel, Knobs


def add_record(database: Any, description: str, knobs: Knobs, seconds: float) -> None:
    workload = database.commit_workload(_workload(description))
    schedule = s_tir.Schedule(workload.mod)
    for name, value in knobs.items():
        schedule.annotate(schedule.get_sblock("root"), name, value)
    database.commit_tuning_record(ms.database.TuningRecord(schedule.trace, workload, [seconds]))


def tuned_knobs(kernel: Kernel, target: Any) -> Knobs | None:
    """Those of the kernel's best record in the current database."""
    database = ms.database.Database.current()
    if database is None:
        return None
    tuned = database.query_ir_module(_workload(kernel.description), target, "main")
    if tuned is None:
        return None
    return {str(name): int(value) for name, value in tuned["main"].body.block.annotations.items()}


def _workload(description: str) -> Any:
    return tvm.IRModule({"main": _stand_in().with_attr("relayq.kernel", description)})


@functools.cache
def _stand_in() -> Any:
    return te.create_prim_func([te.compute((1,), lambda i: i, "kernel")])

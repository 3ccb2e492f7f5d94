"""`tune` and `apply_log`. They check their arguments, and that TVM is there, before importing the search."""

import math
import numbers
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relayq import hosts
from relayq.errors import RelayqError
from relayq.files import PathLike, check_writable
from relayq.tuning.interrupts import interrupt_held
from relayq.tuning.tuner import current_tuner

if TYPE_CHECKING:
    from relayq.tuning.log import Record
    from relayq.tuning.run import Tuning


def tune(
    mod: Any,
    target: Any = "cpu",
    seconds: float = 600.0,
    log: PathLike = "tune.log",
    *,
    params: Any = None,
    threads: int | None = None,
    tracker: str | None = None,
    key: str | None = None,
    tensor_cores: bool = True,
) -> "Tuning":
    """Spend about `seconds` on finding faster kernels, and add them to `log` for `build(mod, target, log)`.

    It goes on from what the log holds. Kernels are timed on this machine, on the `threads` that `load` would
    use, or else on the devices that the RPC `tracker` at "HOST:PORT" knows by `key`.
    """
    start, host = time.monotonic(), hosts.current()
    from relayq.hosts import target as targets
    from relayq.tuning import candidates, devices, run

    if not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise RelayqError(f"seconds must be a positive number, such as 600, not {seconds!r}.")
    check_writable(log)
    target = targets.parse(target, tensor_cores)
    found = devices.find(target, threads, tracker, key)
    graph = host.lift(mod, params)
    with tempfile.TemporaryDirectory(prefix="relayq-", ignore_cleanup_errors=True) as folder:
        timer = candidates.CandidateTimer(graph, target, found, Path(folder))
        with interrupt_held(timer.cancel), closing(timer.workers):
            return run.run(timer, Path(log), start + float(seconds))


def apply_log(log: PathLike) -> AbstractContextManager[Any]:
    """A scope in which stock `relay.build` or `tvm.compile` uses a tuning log.

    It gives AutoTVM's `ApplyHistoryBest` or a MetaSchedule `Database`, without the damaged and outdated
    records. At its end it says how many of the log's kernels the builds in it had no use for.
    """
    hosts.current()
    from relayq.tuning.log import read

    return _applied(log, read(log))


@contextmanager
def _applied(path: PathLike, records: Sequence["Record"]) -> Iterator[Any]:
    from relayq.hosts.lowering import collect_kernels
    from relayq.tuning.log import for_building, warn_of_unused

    with collect_kernels() as nodes, current_tuner().applied(for_building(records)) as scope:
        yield scope
    if nodes:
        built = (node.attrs["kernel"] for node in nodes)
        warn_of_unused(path, records, {each.description for x in built for each in (x, *x.alternatives)})

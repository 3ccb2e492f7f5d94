"""The `Tuner` for Relay: AutoTVM's records, and the worker pools and RPC sessions that it runs on."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import autotvm
from tvm.contrib.popen_pool import PopenPoolExecutor, StatusKind

from relayq.hosts import target as targets
from relayq.hosts.relay import opaque
from relayq.tuning import jobs
from relayq.tuning.devices import Devices
from relayq.tuning.log import Record


def applied(records: Sequence[Record]) -> Any:
    decoded = []
    for record in records:
        with contextlib.suppress(
            ValueError, TypeError, LookupError, RuntimeError
        ):  # such as an unknown target
            decoded.append(autotvm.record.decode(record.line))
    return autotvm.apply_history_best(decoded)


class Workers:
    def __init__(self, target: Any, devices: Devices, builders: int, folder: Path) -> None:
        self._build = functools.partial(_build, target, folder)
        self._run = functools.partial(_run, devices, targets.device(target))
        self._builders = PopenPoolExecutor(builders, jobs.BUILD_SECONDS)
        self._new_runners = functools.partial(PopenPoolExecutor, devices.count, None, devices.prepare_worker)
        self._runners = self._new_runners()

    def build(self, modules: Sequence[Any]) -> list[Path | str]:
        return _map(self._builders, self._build, modules)

    def run(self, work: Sequence[jobs.Job]) -> list[list[float] | str]:
        results = _map(self._runners, self._run, work)
        if any(isinstance(result, str) for result in results):
            self._runners = self._new_runners()
        return results

    def close(self) -> None:
        for pool in (self._builders, self._runners):
            pool.__del__()  # A pool has no other way to stop.


def _map(pool: Any, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [
        value if status == StatusKind.COMPLETE else str(value) or type(value).__name__
        for status, value in pool.map_with_error_catching(function, items)
    ]


def _build(target: Any, folder: Path, module: Any) -> Path:
    jobs.check_wanted(folder)
    with opaque.stock_kernels(opt_level=3):
        return Path(jobs.export(folder, tvm.build(module, target=target)))


def _run(devices: Devices, device: str, job: jobs.Job) -> list[float]:
    session = devices.connect()
    return job.measure(job.load(session), session.device(device))


def network_timer(module: Any, device: Any, inputs: Mapping[str, Any]) -> jobs.Timer:
    try:
        create = module.get_function("default")
    except AttributeError:  # It has control flow, so it was built for the VM.
        machine = tvm.runtime.vm.VirtualMachine(module, device)
        return lambda: machine.benchmark(device, **inputs, **jobs.TIMING).results
    executor = create(device)
    for name, tensor in inputs.items():
        executor["set_input"](name, tensor)
    evaluate = executor.time_evaluator("run", device, **jobs.TIMING)
    return lambda: evaluate().results

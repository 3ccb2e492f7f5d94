"""The `Tuner` for Relax: MetaSchedule's builder, RPC runner and database."""

import functools
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.s_tir import meta_schedule as ms

from relayq.hosts import target as targets
from relayq.hosts.relax.database import add_record
from relayq.tuning import jobs
from relayq.tuning.devices import Devices
from relayq.tuning.log import Record


def applied(records: Sequence[Record]) -> Any:
    database = ms.database.MemoryDatabase()
    for record in records:
        if record.description:
            add_record(database, record.description, record.knobs, record.seconds)
    return database


class Workers:
    """The runner's artifact is a pickled job, which names all the libraries that are timed side by side."""

    def __init__(self, target: Any, devices: Devices, builders: int, folder: Path) -> None:
        self._target, self._devices, self._builders, self._folder = target, devices, builders, folder
        self._runner: Any = None

    @functools.cached_property
    def _builder(self) -> Any:
        return ms.builder.LocalBuilder(
            max_workers=self._builders,
            timeout_sec=jobs.BUILD_SECONDS,
            f_build=functools.partial(_build, self._folder),
            f_export=functools.partial(jobs.export, self._folder),
        )

    def build(self, modules: Sequence[Any]) -> list[Path | str]:
        results = self._builder.build([ms.builder.BuilderInput(module, self._target) for module in modules])
        return [str(each.error_msg) if each.error_msg else Path(each.artifact_path) for each in results]

    def run(self, work: Sequence[jobs.Job]) -> list[list[float] | str]:
        self._runner = self._runner or _runner(self._devices)
        inputs = []
        for number, job in enumerate(work):
            path = self._folder / f"job{number}"
            path.write_bytes(pickle.dumps(job))
            inputs.append(ms.runner.RunnerInput(str(path), targets.device(self._target), []))
        results = [future.result() for future in self._runner.run(inputs)]
        if any(each.error_msg for each in results):
            self.close()
        return [
            str(each.error_msg) if each.error_msg else list(map(float, each.run_secs)) for each in results
        ]

    def close(self) -> None:
        if self._runner is not None:
            self._runner.pool.shutdown()
        self._runner = None


def _build(folder: Path, module: Any, target: Any, params: Any) -> Any:
    jobs.check_wanted(folder)
    with tvm.transform.PassContext(opt_level=3):
        return tvm.tirx.build(module, target=target)


def _runner(devices: Devices) -> Any:
    def load(session: Any, path: str, name: str) -> tuple[jobs.Job, list[Any]]:
        job = pickle.loads(Path(path).read_bytes())
        return job, job.load(session)

    # The runner insists on an address. For this machine `connect` has no use for one.
    return ms.runner.RPCRunner(
        ms.runner.RPCConfig(*(devices.tracker or ("127.0.0.1", 1)), devices.key or "local"),
        f_create_session=lambda config: devices.connect(),
        f_upload_module=load,
        f_alloc_argument=lambda *_: [],
        f_run_evaluator=lambda session, loaded, device, *_: loaded[0].measure(loaded[1], device),
        f_cleanup=lambda *_: None,
        max_workers=devices.count,
        initializer=devices.prepare_worker,
    )


def network_timer(module: Any, device: Any, inputs: Mapping[str, Any]) -> jobs.Timer:
    machine = relax.VirtualMachine(module, device)
    machine.set_input("main", *inputs.values())
    evaluate = machine.time_evaluator("invoke_stateful", device, **jobs.TIMING)
    return lambda: evaluate("main").results

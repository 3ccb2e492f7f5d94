"""Compiles candidates and times them, in other processes, so that one that crashes or hangs only fails."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from relayq import hosts, system
from relayq.errors import RelayqError
from relayq.graph import Graph
from relayq.graph.sizes import typical
from relayq.hosts import target as targets
from relayq.tuning import jobs, log
from relayq.tuning.devices import Devices
from relayq.tuning.jobs import Job, KernelJob, NetworkJob
from relayq.tuning.tasks import Point, Task
from relayq.tuning.tuner import current_tuner

logger = logging.getLogger("relayq")

_MOST_BUILDERS = 8


class CandidateTimer:
    def __init__(self, graph: Graph, target: Any, devices: Devices, folder: Path) -> None:
        self.graph, self.target, self.folder = graph, target, folder
        self.devices = devices
        self._as_graphs = targets.device(target) == "cuda" and devices.tracker is None
        self.builders = min(system.logical_cpus(), _MOST_BUILDERS)
        self.workers = current_tuner().Workers(target, devices, self.builders, folder)
        self._libraries: dict[tuple[Task, Point], Path | None] = {}

    def cancel(self) -> None:
        """Drop the builds that are waiting, and have the next use of the workers raise InterruptedError."""
        (self.folder / jobs.CANCELLED).touch()

    def build_network(self, records: Sequence[log.Record]) -> Path:
        """The very module that `relayq.build` makes of these records."""
        with current_tuner().applied(log.for_building(records)):
            return Path(jobs.export(self.folder, hosts.current().build(self.graph, self.target)))

    def time_networks(self, libraries: Sequence[Path], seconds: float) -> list[float] | None:
        """None if the inputs' shapes are not known, so that none can be made up."""
        if not all(node.type for node in self.graph.inputs):
            return None
        inputs = {node.name: typical(node.tensor) for node in self.graph.inputs}
        return self._must_run(NetworkJob(libraries, seconds, inputs, as_graphs=self._as_graphs))

    def time_kernels(
        self, candidates: Mapping[Task, Sequence[Point]], seconds: float
    ) -> Iterator[tuple[Task, dict[Point, float]]]:
        """For each task, the times of its candidates and its default. A failure's time is infinite."""
        self._compile([(task, point) for task in candidates for point in (task.default, *candidates[task])])
        for tasks in itertools.batched(candidates, self.devices.count):
            built = {
                task: [
                    p for p in dict.fromkeys((task.default, *candidates[task])) if self._libraries[task, p]
                ]
                for task in tasks
            }
            results = self._run([self._job(task, built[task], seconds) for task in tasks])
            for task, result in zip(tasks, results, strict=True):
                times = self._one_by_one(task, built[task], seconds) if isinstance(result, str) else result
                yield (
                    task,
                    dict.fromkeys(candidates[task], math.inf) | dict(zip(built[task], times, strict=True)),
                )

    def _compile(self, wanted: Sequence[tuple[Task, Point]]) -> None:
        missing = [each for each in dict.fromkeys(wanted) if each not in self._libraries]
        modules = {(task, point): module for task, point in missing if (module := task.take_module(point))}
        self._libraries.update(dict.fromkeys(missing))
        results = self._unless_cancelled(self.workers.build, list(modules.values())) if modules else []
        for (task, point), result in zip(modules, results, strict=True):
            if isinstance(result, Path):
                self._libraries[task, point] = result
            elif point == task.default:
                raise RelayqError(f"Cannot compile {task.kernel.name} for timing: {_reason(result)}")
            else:
                logger.debug("%s does not compile with %s: %s", task.kernel.name, task.knobs(point), result)

    def _run(self, work: Sequence[Job]) -> list[list[float] | str]:
        return self._unless_cancelled(self.workers.run, work)

    def _unless_cancelled(self, do: Callable[[Sequence[Any]], list[Any]], work: Sequence[Any]) -> list[Any]:
        """Ctrl-C also ends the workers, and their failures must not be logged as the candidates'."""
        jobs.check_wanted(self.folder)
        results = do(work)
        jobs.check_wanted(self.folder)
        return results

    def _job(self, task: Task, points: Sequence[Point], seconds: float) -> Job:
        libraries = [library for point in points if (library := self._libraries[task, point])]
        trial, kernel = task.trial, task.trial.kernel
        *inputs, result = map(kernel.roomy, (*kernel.layer.inputs, kernel.layer.result))
        return KernelJob(
            libraries, seconds, inputs, trial.constants, result, trial.calls, as_graphs=self._as_graphs
        )

    def _one_by_one(self, task: Task, points: Sequence[Point], seconds: float) -> list[float]:
        """Find out which candidate ended a job. If the default fails too, the device is to blame."""
        times = self._must_run(self._job(task, points[:1], seconds))
        for point in points[1:]:
            (result,) = self._run([self._job(task, [task.default, point], seconds)])
            times.append(math.inf if isinstance(result, str) else times[0] * result[1] / result[0])
        return times

    def _must_run(self, job: Job) -> list[float]:
        (result,) = self._run([job])
        if isinstance(result, str):
            device = (
                repr(self.devices.key)
                if self.devices.tracker
                else f"this machine's {targets.device(self.target)}"
            )
            raise RelayqError(
                f"The model does not run on {device} ({_reason(result)}). Check that the target describes it."
            )
        return result


def _reason(error: str) -> str:
    """TVM's messages end with the cause, after a backtrace."""
    return error.strip().rpartition("\n")[2].strip()

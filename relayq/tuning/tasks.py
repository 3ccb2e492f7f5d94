"""A network's tunable kernels, and what is known about each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from relayq.errors import RelayqError
from relayq.graph import Node
from relayq.kernels import Kernel, tir
from relayq.kernels.arena import size_in_bytes
from relayq.kernels.kernel import Knobs
from relayq.kernels.knobs import in_space, is_tunable
from relayq.tuning import log
from relayq.tuning.jobs import ENTRY
from relayq.tuning.trial import Trial

Point = tuple[int, ...]
"""A value for each knob, in the order of the kernel's space."""


class Task:
    """One kernel, however many layers call it.

    `times` holds what was tried. Each time was taken beside the default's and is scaled by it, so times
    compare across runs and devices. `chosen` is what a build with the log uses now.
    """

    def __init__(self, nodes: Sequence[Node], network_bytes: int) -> None:
        self.kernel: Kernel = nodes[0].attrs["kernel"]
        self.calls = len(nodes)
        self.trial = Trial(nodes[0], network_bytes)
        self.space = self.kernel.space()
        self.default = self.chosen = self.point(self.kernel.defaults())
        self.times: dict[Point, float] = {}
        self.misfits: set[Point] = set()
        self.least_logged = math.inf
        self.exhausted = False
        self._modules: dict[Point, Any] = {}

    def point(self, knobs: Knobs) -> Point:
        return tuple(knobs.get(name, 0) for name in self.space)

    def knobs(self, point: Point) -> Knobs:
        return dict(zip(self.space, point, strict=True))

    def fits(self, point: Point) -> bool:
        """Only the generator knows which knobs go together, so this generates the kernel, and keeps it."""
        if point not in self._modules and point not in self.misfits:
            try:
                self._modules[point] = tir.module_of({ENTRY: self.trial.kernel.tensors(self.knobs(point))})
            except RelayqError:
                self.misfits.add(point)
        return point in self._modules

    def take_module(self, point: Point) -> Any:
        """The trial as TIR, or None if the knobs do not fit."""
        return self._modules.pop(point) if self.fits(point) else None

    def learn(self, times: Mapping[Point, float], target: Any) -> list[log.Record]:
        """Take in times that were measured together. Returns them as records."""
        scaled = {} if self.default in self.times else {self.default: times[self.default]}
        scale = (self.times | scaled)[self.default] / times[self.default]
        scaled |= {point: seconds * scale for point, seconds in times.items() if point != self.default}
        self.times |= scaled
        return [log.make_record(self.kernel, self.knobs(p), scaled[p], target, trial=True) for p in scaled]

    def choose(self, point: Point, target: Any) -> log.Record:
        """The record that makes builds use `point`. They take the fastest, so it undercuts earlier ones."""
        seconds = min(self.times[point], 0.999 * self.least_logged)
        return log.make_record(self.kernel, self.knobs(point), seconds, target)


def find_tasks(nodes: Iterable[Node], records: Sequence[log.Record]) -> list[Task]:
    """The tasks for a network's kernel nodes, each as far on as the records leave it."""
    callers: dict[str, list[Node]] = defaultdict(list)
    weights: set[Node] = set()
    for node in nodes:
        callers[node.attrs["kernel"].description].append(node)
        weights.update(source for source in node.inputs if source.is_const)
    network_bytes = sum(size_in_bytes(node.tensor) for node in weights)
    tasks = {
        description: Task(calls, network_bytes)
        for description, calls in callers.items()
        if is_tunable(calls[0].attrs["kernel"])
    }
    for record in records:
        task = tasks.get(record.description)
        if task and record.task != log.TRIAL:
            task.least_logged = min(task.least_logged, record.seconds)
        elif task and record.seconds and in_space(record.knobs, task.space):
            task.times[task.point(record.knobs)] = record.seconds
    for task in tasks.values():
        if task.times.get(task.default, math.inf) == math.inf:  # They were timed beside another default.
            task.times.clear()
    for record in log.for_building(records):
        if task := tasks.get(record.description):
            task.chosen = task.point(record.knobs)
    return list(tasks.values())

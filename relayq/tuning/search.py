"""Spends the time budget, round by round, on the kernels that cost most."""

import logging
import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence

from relayq.bars import Bar
from relayq.tuning.candidates import CandidateTimer
from relayq.tuning.confirm import finalists
from relayq.tuning.proposals import propose
from relayq.tuning.tasks import Point, Task
from relayq.tuning.trial import work

logger = logging.getLogger("relayq")

_SECONDS_EACH = 0.03
_BATCH = 4  # Candidates that a kernel is given at a time.
_BATCHES_PER_BUILDER = 4


def search(
    tasks: Sequence[Task], timer: CandidateTimer, end: float, keep: Callable[[Task, dict[Point, float]], None]
) -> int:
    """Try candidates, and stop in time to re-time the finalists by `end`. Returns how many were tried.

    However late it is, there is one round.
    """
    rng = random.Random(sum(len(task.times) for task in tasks))
    start, tried, batches = time.monotonic(), 0, 1
    with _Progress(tasks, end - start) as progress:
        while batches > 0 and not all(task.exhausted for task in tasks):
            began, before = time.monotonic(), tried
            for task, times in timer.time_kernels(_next_round(tasks, batches, rng), _SECONDS_EACH):
                keep(task, times)
                tried += len(times) - 1
                progress.show(time.monotonic() - start, tried)
            if tried == before:  # The kernels of this round had nothing left to try.
                continue
            now = time.monotonic()
            left = (end - now) * (tried - before) / (now - began)
            left -= sum(len(finalists(task)) for task in tasks)
            batches = min(math.ceil(left / _BATCH), 4 * batches, _BATCHES_PER_BUILDER * timer.builders)
    return tried


def _next_round(tasks: Sequence[Task], batches: int, rng: random.Random) -> dict[Task, list[Point]]:
    """Each kernel's share of all trials follows its share of the network's time."""
    cost, given = _costs(tasks), Counter[Task]()
    for _ in range(batches):
        open_tasks = (task for task in tasks if not task.exhausted)
        given[max(open_tasks, key=lambda task: cost[task] / (len(task.times) + given[task] + _BATCH))] += (
            _BATCH
        )
    candidates = {task: propose(task, count, rng) for task, count in given.items()}
    for task, points in candidates.items():
        task.exhausted = len(points) < given[task]
    return {task: points for task, points in candidates.items() if points}


def _costs(tasks: Sequence[Task]) -> dict[Task, float]:
    """A kernel that has not been timed is taken to do its work as fast as the others."""
    rates = [task.times[task.default] / work(task.kernel) for task in tasks if task.times]
    rate = statistics.median(rates or [1])
    return {task: task.calls * min(task.times.values(), default=rate * work(task.kernel)) for task in tasks}


class _Progress:
    """A bar on a terminal. Elsewhere a line on the logger, for each tenth of the time."""

    def __init__(self, tasks: Sequence[Task], seconds: float) -> None:
        self.tasks, self.seconds, self.tenths = tasks, max(seconds, 1), -1
        self.bar = Bar(
            total=1, bar_format="Tuning {percentage:3.0f}%|{bar}| {desc}", leave=False, disable=None
        )

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *error: object) -> None:
        self.bar.close()

    def show(self, elapsed: float, tried: int) -> None:
        timed = [task for task in self.tasks if task.times]
        before = sum(task.calls * task.times[task.default] for task in timed)
        after = sum(task.calls * min(task.times.values()) for task in timed)
        text = f"{tried} trials; {len(timed)} of {len(self.tasks)} kernels, {before / after:.2f}x so far"
        done = min(elapsed / self.seconds, 1)
        if not self.bar.disable:
            self.bar.n = done
            self.bar.set_description_str(text)
        elif int(10 * done) > self.tenths:
            self.tenths = int(10 * done)
            logger.info("Tuning %3.0f%%: %s.", 100 * done, text)

"""Decides what a build may use. The fastest of many noisy times flatters, so it is never enough."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from relayq.tuning.candidates import CandidateTimer
from relayq.tuning.log import Record
from relayq.tuning.tasks import Point, Task

_FINALISTS = 3
_MARGIN = 0.98  # A challenger must take less than this share of the time.
_SECONDS_EACH = 0.12
_ATTEMPTS = 3


@dataclass(frozen=True)
class Winner:
    task: Task
    point: Point
    speedup: float


def finalists(task: Task) -> list[Point]:
    """What is worth timing again beside the default: the best trials, and what builds use now."""
    fastest = sorted(task.times, key=task.times.__getitem__)[:_FINALISTS]
    challengers = [point for point in fastest if task.times[point] < _MARGIN * task.times[task.default]]
    return [point for point in dict.fromkeys((task.chosen, *challengers)) if point != task.default]


def find_winners(
    tasks: Sequence[Task], timer: CandidateTimer, keep: Callable[[Task, dict[Point, float]], None]
) -> list[Winner]:
    """The kernels whose knobs should change, the clearest gains first."""
    winners = []
    for task, times in timer.time_kernels(
        {t: points for t in tasks if (points := finalists(t))}, _SECONDS_EACH
    ):
        keep(task, times)
        holder, best = (
            min(task.chosen, task.default, key=times.__getitem__),
            min(times, key=times.__getitem__),
        )
        point = best if times[best] < _MARGIN * times[holder] else holder
        if point != task.chosen:
            winners.append(Winner(task, point, times[task.chosen] / times[point]))
    return sorted(winners, key=lambda winner: -winner.speedup)


def confirm(
    winners: Sequence[Winner],
    timer: CandidateTimer,
    baseline: Path,
    records: Sequence[Record],
    seconds: float,
    end: float,
) -> tuple[Sequence[Winner], list[float] | None]:
    """Build the network with the winners, and keep them only if it beats `baseline`, the one of `records`.

    If it does not and `end` is still ahead, the clearer half gets another chance. Also returns the two
    networks' times, if they could be run.
    """
    for _ in range(_ATTEMPTS):
        if not winners:
            break
        start = time.monotonic()
        tuned = timer.build_network(
            [*records, *(each.task.choose(each.point, timer.target) for each in winners)]
        )
        times = timer.time_networks([baseline, tuned], seconds)
        if times is None or times[1] < times[0]:
            return winners, times
        if 2 * time.monotonic() - start > end:
            break
        winners = winners[: len(winners) // 2]
    return [], None

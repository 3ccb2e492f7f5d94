"""One run of the tuner: build the network as the log has it, search, and confirm what was found."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from relayq.hosts.lowering import collect_kernels
from relayq.tuning import log
from relayq.tuning.candidates import CandidateTimer
from relayq.tuning.confirm import confirm, find_winners
from relayq.tuning.search import search
from relayq.tuning.tasks import Point, Task, find_tasks

logger = logging.getLogger("relayq")


@dataclass(frozen=True)
class Tuning:
    """What a run did: `trials` are its own, and `resumed` those that it found in the log.

    `speedup` is that of the whole network over a build with the log as it was, or None if it cannot be run.
    """

    kernels: int
    trials: int
    resumed: int
    improved: int
    speedup: float | None


def run(timer: CandidateTimer, path: Path, end: float) -> Tuning:
    start = time.monotonic()
    records = log.read(path) if path.exists() else []
    log.append(path, [])
    with collect_kernels() as nodes:
        baseline = timer.build_network(records)
    tasks, building = find_tasks(nodes, records), time.monotonic() - start
    if not tasks:
        logger.warning("This model has no kernel to tune.")
        return Tuning(0, 0, 0, 0, 1.0)
    resumed = sum(len(task.times.keys() - {task.default}) for task in tasks)
    logger.info("Tuning %d kernels, after the %d trials in %s.", len(tasks), resumed, path)
    timer.time_networks([baseline], 0)  # A device that cannot run the model must not cost the whole budget.

    def keep(task: Task, times: dict[Point, float]) -> None:
        log.append(path, task.learn(times, timer.target))

    # Confirming takes another build, and the loading and timing of two networks.
    timing = min((end - start) / 100, 3)
    tried = search(tasks, timer, end - 1.5 * building - 3 * timing, keep)
    winners, times = confirm(find_winners(tasks, timer, keep), timer, baseline, records, timing, end)

    recorded = {record.description for record in log.for_building(records)}
    defaults = [task.choose(task.default, timer.target) for task in tasks if task.times]
    chosen = [each.task.choose(each.point, timer.target) for each in winners]
    recorded.update(record.description for record in chosen)
    log.append(path, [*chosen, *(record for record in defaults if record.description not in recorded)])

    whole = f" The network takes {1e3 * times[1]:.3g} ms, down from {1e3 * times[0]:.3g} ms." if times else ""
    logger.info("%d trials made %d of %d kernels faster.%s", tried, len(winners), len(tasks), whole)
    speedup = times[0] / times[1] if times else None if winners else 1.0
    return Tuning(len(tasks), tried, resumed, len(winners), speedup)

"""Accuracy and latency of one engine, each in a fresh process so that a crash is only a failed row."""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES, Job, Run, environment

import relayq
from relayq.runtime.executor import Port

BURST_SECONDS = 0.1
TIMED_INPUTS = 8
SETTLE_SECONDS = 0.05
# How many copies of the engine run at once, and how many processes only spin.
SITUATIONS = {"idle": (1, 0), "beside a busy process": (1, 1), "two servers": (2, 0)}
BUSY_TURNS = 5


def _start(variables: dict[str, str], log: Path) -> None:
    os.environ.update(variables)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _worker(threads: int, avx2: bool, artifact: Path) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _start, (environment(threads, avx2), artifact.with_suffix(".log")))


def in_process(function: Callable[..., Any], engine: str, artifact: Path, avx2: bool, *args: Any) -> Any:
    """Call `function(engine, artifact, threads, *args)` in a process of its own, on all cores."""
    threads = len(os.sched_getaffinity(0))
    with _worker(threads, avx2, artifact) as worker:
        return worker.submit(function, engine, artifact, threads, *args).result()


@cache
def _loaded(engine: str, artifact: Path, threads: int) -> Run:
    return ENGINES[engine].load(artifact, threads)


def prepare(engine: str, artifact: Path, threads: int, job: Job) -> dict[str, float]:
    start = time.perf_counter()
    details = ENGINES[engine].prepare(job, artifact)
    return {"prepare_s": time.perf_counter() - start, **details}


def score(
    engine: str, artifact: Path, threads: int, port: Port, images: Path, labels: list[int], exact: Path
) -> dict[str, float]:
    """In percent. The engine "float" writes its logits to `exact`, and the others are compared with those."""
    run, logits = _loaded(engine, artifact, threads), []

    def model(batch: np.ndarray) -> np.ndarray:
        logits.append(np.array(run(batch)[0]))
        return logits[-1]

    model.inputs = [port]  # type: ignore[attr-defined]
    replayed = iter(logits if engine == "float" else np.load(exact))
    data = {port.name: np.load(images, mmap_mode="r"), "labels": labels}
    result = relayq.evaluate(model, data, lambda batch: next(replayed))
    if engine == "float":
        np.save(exact, logits)
    return {"top1": 100 * result.top1, "changed": 100 * result.changed}


def outputs(
    engine: str, artifact: Path, threads: int, feeds: list[dict[str, np.ndarray]]
) -> list[np.ndarray]:
    """Each output for all the feeds, joined along the batch."""
    run = _loaded(engine, artifact, threads)
    return [np.concatenate(each) for each in zip(*(run(*feed.values()) for feed in feeds), strict=True)]


def first_outputs(
    engine: str, artifact: Path, threads: int, feeds: list[dict[str, np.ndarray]]
) -> list[np.ndarray]:
    """For each feed, in whatever shape it has."""
    run = _loaded(engine, artifact, threads)
    return [np.array(run(*feed.values())[0]) for feed in feeds]


def _stream(engine: str, artifact: Path, threads: int, calls: Sequence[Sequence[np.ndarray]]) -> float:
    """The mean of one pass over the calls, in milliseconds, after one that refills the caches."""
    run = _loaded(engine, artifact, threads)
    run(*calls[-1])
    start = time.perf_counter()
    for inputs in calls:
        run(*inputs)
    return 1e3 * (time.perf_counter() - start) / len(calls)


def _burst(engine: str, artifact: Path, threads: int, calls: Sequence[Sequence[np.ndarray]]) -> float:
    """The median of a short run of calls, in milliseconds, after two that refill the caches.

    They take turns, since a CPU would learn where the zeros of a single input are.
    """
    run, times = _loaded(engine, artifact, threads), list[float]()
    while len(times) < 5 or sum(times[2:]) < BURST_SECONDS:
        start = time.perf_counter()
        run(*calls[len(times) % len(calls)])
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times[2:]))


def _settle() -> None:
    """Wait until this process's idle threads have stopped spinning, or they would slow the next engine."""
    for _ in range(40):
        start = time.process_time()
        time.sleep(SETTLE_SECONDS)
        if time.process_time() - start < SETTLE_SECONDS / 10:
            return


def latencies(
    artifacts: Mapping[str, Path],
    threads: int,
    avx2: bool,
    calls: Sequence[Sequence[np.ndarray]],
    rounds: int,
    is_stream: bool = False,
) -> dict[str, list[float]]:
    """Each engine's time in each round. The engines take turns, so that drift touches all alike.

    The `calls` have the same shapes, unless it `is_stream`.
    """
    timer: Callable[..., float] = _stream if is_stream else _burst
    times: dict[str, list[float]] = {engine: [] for engine in artifacts}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(_worker(threads, avx2, path)) for name, path in artifacts.items()
        }
        for _ in range(rounds + 1):
            for name, worker in workers.items():
                times[name].append(
                    worker.submit(timer, name.partition(" ")[0], artifacts[name], threads, calls).result()
                )
                worker.submit(_settle).result()
    return {engine: each[1:] for engine, each in times.items()}


def _count_calls(engine: str, artifact: Path, inputs: Sequence[np.ndarray], seconds: float) -> int:
    run, end, calls = _loaded(engine, artifact, 0), time.perf_counter() + seconds, 0
    while time.perf_counter() < end:
        run(*inputs)
        calls += 1
    return calls


def _spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def call_rates(
    artifacts: Mapping[str, Path], situation: str, inputs: Sequence[np.ndarray], seconds: float
) -> dict[str, float]:
    """Each engine's calls a second with its default threads, over all its servers. The median turn."""
    servers, spinners = SITUATIONS[situation]
    rates: dict[str, list[float]] = {engine: [] for engine in artifacts}
    with ExitStack() as stack:
        workers = {
            name: [stack.enter_context(_worker(0, False, path)) for _ in range(servers)]
            for name, path in artifacts.items()
        }
        others = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        turn = seconds / BUSY_TURNS
        for _ in range(BUSY_TURNS + 1):
            for name, own in workers.items():
                spinning = [others.submit(_spin, turn) for _ in range(spinners)]
                counts = [worker.submit(_count_calls, name, artifacts[name], inputs, turn) for worker in own]
                rates[name].append(sum(count.result() for count in counts) / turn)
                wait([*spinning, *(worker.submit(_settle) for worker in own)])
    return {engine: float(np.median(each[1:])) for engine, each in rates.items()}

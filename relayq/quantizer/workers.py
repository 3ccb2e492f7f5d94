"""Spread calibration over the cores, a whole sample or layer to each.

Threads inside a kernel or a matrix product would leave the NumPy work between them serial, and they wait
for one another by spinning, which crawls on a machine that has other work.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from threadpoolctl import ThreadpoolController

from relayq.bars import Bar
from relayq.runtime.threads import thread_count

# More would only wait for the interpreter's lock, each holding a sample's tensors.
MAX_WORKERS = 6


def progress[T](items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    """A bar on a terminal, for a step that turns out to be long."""
    return Bar(items, what, total, leave=False, disable=None, delay=0.5)


def in_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, in order, reading only a few items ahead."""
    workers = min(thread_count(), MAX_WORKERS)
    started: deque[Future[R]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > workers:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def for_each[T, R](function: Callable[[T], R], items: Iterable[T], what: str) -> dict[T, R]:
    """Each item's result, with a progress bar."""
    items = list(items)
    return dict(zip(items, progress(in_parallel(function, items), what, len(items)), strict=True))


def serial_matrix_products() -> AbstractContextManager[Any]:
    return _libraries().limit(limits=1, user_api="blas")


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()

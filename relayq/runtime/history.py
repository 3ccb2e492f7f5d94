"""What a stream remembers of one sequence: its length, its padding, and the pages of its caches."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from relayq.errors import RelayqError
from relayq.runtime.executor import Port
from relayq.runtime.pages import PAGE, pages_for
from relayq.runtime.stream_plan import SequencePlan

# Pages are allocated for this many tokens beyond those in sight.
_ROOM = 256


class Stepper(Protocol):
    """Runs a module's step. A state is a tensor on its device, which a step changes in place."""

    def step(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]: ...

    def new_state(self, shape: tuple[int, ...], dtype: str, start: np.ndarray | None = None) -> Any:
        """Its first pages are `start`, and the others hold anything."""

    def read_state(self, state: Any) -> np.ndarray: ...


def sizer(length: int) -> np.ndarray:
    """An empty tensor that only tells a module a length."""
    return np.empty((length, 0), "int32")


def along(x: np.ndarray, axis: int, start: int, stop: int) -> np.ndarray:
    return x[(*[slice(None)] * axis, slice(start, stop))]


class History:
    """Arrays are replaced and never changed, so that a copy may share them. Pages are its own."""

    def __init__(self, stepper: Stepper, plan: SequencePlan, ports: Mapping[str, Port]) -> None:
        self._stepper, self.plan, self._ports = stepper, plan, ports
        self.length = 0
        self.source: Any = None
        """What was given once."""
        self._samples = 0
        self._mask = np.ones((0, 0), bool)
        """Which items are no padding. It may run on past the `length`."""
        self._pages: Any = None

    @property
    def holds_source(self) -> bool:
        return self.plan.is_given_once and self.length > 0

    def begin(self, given: Mapping[str, Any], samples: int) -> None:
        """Make room for a call's items, and note their mask."""
        plan, count = self.plan, given[self.plan.source].shape[self.plan.axis]
        if self.length and samples != self._samples:
            raise RelayqError(
                f"The stream holds {self._samples} sample(s), and was given {samples}. Reset it first."
            )
        mask = given.get(plan.mask)
        if mask is not None and mask.shape not in ((samples, count), (samples, self.length + count)):
            raise RelayqError(
                f"Input {plan.mask!r} must have shape {(samples, count)}, for the new tokens, not "
                f"{mask.shape}."
            )
        added = np.ones((samples, count), bool) if mask is None else mask != 0
        kept = self.length + count - added.shape[1]
        self._mask = np.concatenate([self._mask[:, :kept], added], 1) if kept else added
        if plan.caches and (samples != self._samples or self._pages.shape[0] * PAGE < self.length + count):
            room = 0 if plan.is_given_once else max(_ROOM, self.length)
            self._allocate(pages_for(min(self.length + count + room, plan.capacity)), samples)
        self._samples = samples

    def begin_once(self, feeds: dict[str, Any], samples: int) -> None:
        """Like `begin`, except that later calls add nothing, and must not bring anything else."""
        name, source = self.plan.source, feeds[self.plan.source]
        if not self.length:
            self.begin(feeds, samples)
            self.source = source.copy()
            return
        if source is not self.source and not np.array_equal(source, self.source):
            raise RelayqError(f"The stream has its {name!r}, and was given another. Reset it first.")
        feeds[name] = along(source, self.plan.axis, 0, 0)

    def supply(self, feeds: dict[str, Any]) -> None:
        """Add the inputs that a step takes for this sequence."""
        plan = self.plan
        mask = self._mask[:, : self.length + feeds[plan.source].shape[plan.axis]]
        if plan.mask:
            feeds[plan.mask] = mask.astype(self._ports[plan.mask].dtype)
        for port in map(self._ports.__getitem__, plan.positions):
            if len(port.shape or ()) == 1:
                feeds[port.name] = np.arange(self.length, mask.shape[1], dtype=port.dtype)
            else:  # Padding takes no position.
                before = np.count_nonzero(mask[:, : self.length], 1)[:, None]
                feeds[port.name] = np.maximum(before + mask[:, self.length :].cumsum(1) - 1, 0).astype(
                    port.dtype
                )
        if plan.caches:
            feeds[plan.pages], feeds[plan.length] = self._pages, sizer(self.length)

    def copy(self) -> History:
        twin = copy.copy(self)
        if self._pages is not None:
            twin._allocate(self._pages.shape[0], self._samples)
        return twin

    def _allocate(self, pages: int, samples: int) -> None:
        kept = self._stepper.read_state(self._pages)[: pages_for(self.length)] if self.length else None
        self._pages = self._stepper.new_state((pages, samples, self.plan.width), self.plan.dtype, kept)

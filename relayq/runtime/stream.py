"""`Stream`: a run of calls of one model, with the state that they share."""

from __future__ import annotations

import copy
import numbers
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.runtime import inputs
from relayq.runtime.executor import Port
from relayq.runtime.history import History, Stepper, along, sizer
from relayq.runtime.stream_plan import CarriedPlan, StreamPlan

Arrays = dict[str, Any]


class StreamFull(RelayqError):
    """A call would take a stream past its capacity. The stream is as it was before that call."""


class Stream:
    """Call it with the model's inputs that are not state. It returns the outputs that are not state.

    A call that fails leaves it as it was. Streams of one model share its weights.
    """

    def __init__(self, stepper: Stepper, plan: StreamPlan, capacity: int | None = None) -> None:
        if capacity is not None and (not isinstance(capacity, numbers.Integral) or capacity < 1):
            raise RelayqError(f"capacity must be a positive integer, not {capacity!r}.")
        self._stepper, self._plan, self._lock = stepper, plan, threading.Lock()
        self.inputs, self.outputs = plan.given, plan.returned
        self._ports = {port.name: port for port in plan.inputs}
        self._histories = [History(stepper, each, self._ports) for each in plan.sequences]
        self._own = next((each for each in self._histories if not each.plan.is_given_once), None)
        self.capacity = (
            min(self._own.plan.capacity, capacity or self._own.plan.capacity) if self._own else None
        )
        self._carried: Arrays = {}
        self._calls = 0

    @property
    def length(self) -> int:
        """The tokens that it holds. If its state does not grow, the calls that it has taken."""
        return self._own.length if self._own else self._calls

    def __call__(self, /, *arrays: Any, all_positions: bool = False, **named: Any) -> Any:
        """A decoder gives the logits of the last position, unless it is asked for `all_positions`."""
        with self._lock:
            given = self._checked(arrays, named)
            before = self._carried, [each.length for each in self._histories]
            try:
                steps = self._run(given, all_positions)
            except BaseException:
                self._carried = before[0]
                for history, length in zip(self._histories, before[1], strict=True):
                    history.length = length
                raise
            self._calls += 1
        joined = [[step[port.name] for step in steps] for port in self.outputs]
        results = [parts[0] if len(parts) == 1 else np.concatenate(parts, 1) for parts in joined]
        return results[0] if len(results) == 1 else tuple(results)

    def reset(self) -> None:
        """Forget everything."""
        with self._lock:
            self._carried, self._calls = {}, 0
            for history in self._histories:
                history.length = 0

    def cut(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        with self._lock:
            growing = self._own.plan.growing if self._own else {}
            if not self._own or any(
                each.input not in growing and not self._is_held(each) for each in self._plan.carried
            ):
                raise RelayqError(
                    "A recurrent state cannot be cut back. Keep a `copy()` to return to, or `reset()`."
                )
            if not isinstance(length, numbers.Integral) or not 0 <= length <= self.length:
                raise RelayqError(
                    f"The stream holds {self.length} tokens, so it cannot be cut to {length!r}."
                )
            self._own.length = length
            self._carried = {
                name: np.ascontiguousarray(along(x, growing[name], 0, length)) if name in growing else x
                for name, x in self._carried.items()
            }

    def copy(self) -> Stream:
        """Another stream that goes on from here by itself."""
        with self._lock:
            twin = copy.copy(self)
            twin._lock, twin._histories = threading.Lock(), [each.copy() for each in self._histories]
            twin._own = self._own and twin._histories[self._histories.index(self._own)]
            return twin

    def _is_held(self, state: CarriedPlan) -> bool:
        return any(each.plan.is_given_once and state.input in each.plan.growing for each in self._histories)

    def _checked(self, arrays: tuple[Any, ...], named: Mapping[str, Any]) -> Arrays:
        """By name. Masks may be left out, and so may what was given once."""
        named = dict(named)
        masks = {x.plan.mask: named.pop(x.plan.mask) for x in self._histories if x.plan.mask in named}
        names = [port.name for port in self.inputs]
        for history in self._histories:
            if history.holds_source and history.plan.source not in names[: len(arrays)]:
                named.setdefault(history.plan.source, history.source)
        given = dict(zip(names, inputs.in_order(self.inputs, arrays, named), strict=True)) | masks
        return {name: inputs.checked(self._accepted(name), value) for name, value in given.items()}

    def _accepted(self, name: str) -> Port:
        """A model that takes one token a step is given them one by one."""
        port, own = self._ports[name], self._own and self._own.plan
        if own and own.chunk and name in (own.source, own.mask) and port.shape:
            return port._replace(shape=(*port.shape[: own.axis], None, *port.shape[own.axis + 1 :]))
        return port

    def _run(self, given: Arrays, all_positions: bool) -> list[Arrays]:
        """The outputs of each step."""
        own = self._own
        if not own:
            return [self._step(given, 1)]
        source, axis = given[own.plan.source], own.plan.axis
        count = source.shape[axis]
        if not count:
            raise RelayqError(f"Input {own.plan.source!r} is empty. A call must add to the stream.")
        if own.length + count > (self.capacity or 0):
            raise StreamFull(
                f"The stream is full: it holds {own.length} of at most {self.capacity} tokens, and cannot "
                f"take {count} more. Cut it back, or reset it."
            )
        own.begin(given, self._samples(own, given))
        size = -(-count // -(-count // own.plan.chunk)) if own.plan.chunk else count
        if size == count:
            return [self._step(given, count if all_positions else 1)]
        steps = []
        for first in range(0, count, size):
            part = np.ascontiguousarray(along(source, axis, first, first + size))
            wanted = part.shape[axis] if all_positions else 1
            steps.append(self._step(given | {own.plan.source: part}, wanted))
        return steps if all_positions else steps[-1:]

    def _step(self, given: Arrays, positions_wanted: int) -> Arrays:
        feeds = dict(given)
        for history in self._histories:
            if history is not self._own:
                history.begin_once(feeds, self._samples(history, given))
            history.supply(feeds)
        for state in self._plan.carried:
            feeds[state.input] = self._carried[state.input] if self._carried else self._initial(state, given)
        if self._plan.positions_wanted:
            feeds[self._plan.positions_wanted] = sizer(positions_wanted)
        outputs = self._stepper.step(feeds)
        for history in self._histories:
            history.length += feeds[history.plan.source].shape[history.plan.axis]
        self._carried = {state.input: outputs[state.output] for state in self._plan.carried}
        return outputs

    def _shape(self, name: str, given: Arrays) -> list[int]:
        """That of an input of the model, as far as the given ones show it. Its other open extents are 1."""
        sizes = self._plan.sizes
        known = {size: n for each, x in given.items() for size, n in zip(sizes[each], x.shape, strict=True)}
        return [int(size) if size.isdecimal() else known.get(size, 1) for size in sizes[name]]

    def _samples(self, history: History, given: Arrays) -> int:
        plan = history.plan
        return self._shape(plan.caches[0].past_keys if plan.caches else plan.mask or plan.source, given)[0]

    def _initial(self, state: CarriedPlan, given: Arrays) -> np.ndarray:
        """Zeros, or nothing if it grows."""
        shape = self._shape(state.input, given)
        for each in self._plan.sequences:
            if state.input in each.growing:
                shape[each.growing[state.input]] = 0
        return np.zeros(shape, self._ports[state.input].dtype)

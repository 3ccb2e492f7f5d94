"""What a module records about its state: all that a stream needs to run its step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from relayq.runtime.executor import Port
from relayq.runtime.manifest import ports
from relayq.runtime.pages import CacheShape


@dataclass(frozen=True)
class CarriedPlan:
    """A state that the step returns, to be handed back to it."""

    input: str
    output: str


@dataclass(frozen=True)
class CachePlan:
    """Keys and values that lie in pages, from `start` on. The names are those of the model's own ports."""

    past_keys: str
    past_values: str
    keys: str
    values: str
    start: int
    groups: int
    depth: int
    value_depth: int

    @property
    def shape(self) -> CacheShape:
        return CacheShape(self.groups, self.depth, self.value_depth)


@dataclass(frozen=True)
class SequencePlan:
    """The states that are `growing` by the items of input `source` along `axis`, each with its own axis.

    A step takes at most `chunk` items, or if that is 0 a whole call. The step's input `pages` holds the
    `caches`, and the first extent of its input `length` says how many items they have.
    """

    source: str
    axis: int
    is_given_once: bool
    mask: str
    positions: tuple[str, ...]
    growing: dict[str, int]
    capacity: int
    chunk: int
    pages: str = ""
    length: str = ""
    dtype: str = "float32"
    caches: tuple[CachePlan, ...] = ()

    @property
    def width(self) -> int:
        return sum(cache.shape.width for cache in self.caches)


@dataclass(frozen=True)
class StreamPlan:
    """The ports are the model's own, and `sizes` names each axis of each input.

    The first extent of the step's input `positions_wanted`, if it has one, says how many logits it gives.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sizes: dict[str, tuple[str, ...]]
    carried: tuple[CarriedPlan, ...]
    sequences: tuple[SequencePlan, ...]
    positions_wanted: str = ""

    @staticmethod
    def of(stored: dict[str, Any]) -> StreamPlan:
        """The inverse of `dataclasses.asdict`, by way of JSON."""
        sequences = tuple(
            SequencePlan(**each | {"caches": tuple(CachePlan(**cache) for cache in each["caches"])})
            for each in stored["sequences"]
        )
        parts: dict[str, Any] = {
            "inputs": ports(stored["inputs"]),
            "outputs": ports(stored["outputs"]),
            "carried": tuple(CarriedPlan(**each) for each in stored["carried"]),
            "sequences": sequences,
        }
        return StreamPlan(**stored | parts)

    @property
    def changes_ports(self) -> bool:
        """Whether the step takes other inputs than the model."""
        return bool(self.positions_wanted) or any(each.caches for each in self.sequences)

    @property
    def given(self) -> tuple[Port, ...]:
        """The inputs that a stream asks for."""
        supplied = {each.input for each in self.carried}
        for each in self.sequences:
            supplied.update((each.mask, *each.positions, *each.growing))
        return tuple(port for port in self.inputs if port.name not in supplied)

    @property
    def returned(self) -> tuple[Port, ...]:
        """The outputs that a stream returns."""
        kept = {each.output for each in self.carried}
        kept.update(
            name for each in self.sequences for cache in each.caches for name in (cache.keys, cache.values)
        )
        return tuple(port for port in self.outputs if port.name not in kept)

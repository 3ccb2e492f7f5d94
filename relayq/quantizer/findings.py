"""What calibration measured and decided: plain data for the terminal summary and the report."""

from __future__ import annotations

from dataclasses import dataclass

from relayq.graph.codec import storable


@storable
@dataclass(frozen=True)
class InputFindings:
    """The distribution of a layer's input, as counts in equal bins from `low` to `high`.

    Values outside `clip_low` to `clip_high` saturate. With a range for each channel these are the widest,
    and `spread` is the widest range over the narrowest.
    """

    low: float
    high: float
    counts: tuple[int, ...]
    clip_low: float
    clip_high: float
    spread: float
    bits: int


@storable
@dataclass(frozen=True)
class LayerFindings:
    """`order` is the layer's row in the layer table.

    `sqnr_db` is at the layer's output when it alone is quantized, even if the guard then kept it in float.
    `accumulated_sqnr_db` is at the same place in the final model.
    """

    order: int
    sqnr_db: float
    accumulated_sqnr_db: float | None = None
    input: InputFindings | None = None


@storable
@dataclass(frozen=True)
class Findings:
    """`mode` is "static", "dynamic" or "weights" (compressed). Without a dataset no output is measured.

    `error` is that of the worst part of the outputs on the `held_back` samples, and None if there were too
    few to hold any back. On them `changed` of the `answers` differ from float's. The skip lists, with the
    layers that are `weight_only`, give this model with no guard.
    If the samples fall into a few `groups` of look-alikes, the error is
    only that on more of the same. A compressed decoder has its `divergence` from float in place of an error.
    """

    mode: str
    samples: int = 0
    held_back: int = 0
    error: float | None = None
    budget: float | None = None
    layers: tuple[LayerFindings, ...] = ()
    skip_conv_layers: tuple[int, ...] = ()
    skip_layers: tuple[str, ...] = ()
    summary: str = ""
    changed: int = 0
    answers: int = 0
    groups: int = 0
    weight_only: tuple[int | str, ...] = ()
    divergence: float | None = None

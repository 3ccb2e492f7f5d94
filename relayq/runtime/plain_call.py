"""A call with the model's own inputs and outputs, on a module whose step keeps its caches in pages."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.runtime.history import Stepper, sizer
from relayq.runtime.pages import pages_for
from relayq.runtime.stream_plan import SequencePlan, StreamPlan


def plain_call(stepper: Stepper, plan: StreamPlan, given: Mapping[str, Any]) -> list[np.ndarray]:
    """The past is copied into new pages, and the present out of them."""
    feeds = dict(given)
    paged = {each.pages: (each, _add_pages(stepper, each, feeds)) for each in plan.sequences if each.caches}
    if plan.positions_wanted:
        own = plan.sequences[0]
        feeds[plan.positions_wanted] = sizer(given[own.source].shape[own.axis])
    outputs = stepper.step(feeds)
    for name, (sequence, total) in paged.items():
        pages = stepper.read_state(feeds[name])
        for cache in sequence.caches:
            picks = cache.shape.indices(cache.start, pages.shape[1], total)
            outputs[cache.keys], outputs[cache.values] = (pages[pick].astype("float32") for pick in picks)
    return [outputs[port.name] for port in plan.outputs]


def _add_pages(stepper: Stepper, sequence: SequencePlan, feeds: dict[str, Any]) -> int:
    """Returns the length after the call."""
    first = sequence.caches[0].past_keys
    samples, _, past, _ = feeds[first].shape
    total = past + feeds[sequence.source].shape[sequence.axis]
    pages = np.zeros((max(pages_for(total), 1), samples, sequence.width), sequence.dtype)
    for cache in sequence.caches:
        picks = cache.shape.indices(cache.start, samples, past)
        for name, pick in zip((cache.past_keys, cache.past_values), picks, strict=True):
            if not isinstance(feeds[name], np.ndarray):
                raise RelayqError(f"Input {name!r} is on the GPU. Use `stream()`, which keeps it there.")
            if feeds[name].shape[::2] != (samples, past):
                raise RelayqError(
                    f"Input {first!r} is {feeds[first].shape}, but input {name!r} is {feeds[name].shape}. "
                    "They must agree."
                )
            pages[pick] = feeds[name]
    feeds[sequence.pages] = stepper.new_state(pages.shape, sequence.dtype, pages)
    feeds[sequence.length] = sizer(past)
    return total

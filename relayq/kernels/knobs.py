"""Knobs that come from a log, which may be older than the kernel that they are for."""

import contextlib
from collections.abc import Callable

from relayq.errors import RelayqError
from relayq.kernels.kernel import Kernel, Knobs, Space

LookUp = Callable[[Kernel], Knobs | None]

PREFIX = "relayq."
"""In a tuning log, a kernel's task is its name after this."""

OPTIONAL_KNOBS = ("reuse", "cached")
"""A record that does not name one of these has it off."""


def is_tunable(kernel: Kernel) -> bool:
    return any(len(values) > 1 for values in kernel.space().values())


def ordered_space(kernel: Kernel) -> Space:
    """The space with each default first, so that AutoTVM's config number 0 is the untuned kernel."""
    defaults = kernel.defaults()
    return {
        name: (defaults[name], *(value for value in values if value != defaults[name]))
        for name, values in kernel.space().items()
    }


def in_space(knobs: Knobs | None, space: Space) -> Knobs | None:
    """A record's knobs, or None if it lacks one or has one too many: it timed another kernel than today's."""
    whole = {name: 0 for name in space if name.endswith(OPTIONAL_KNOBS)} | dict(knobs or {})
    if not knobs or whole.keys() != space.keys():
        return None
    return (
        whole if all(type(value) is int and value in space[name] for name, value in whole.items()) else None
    )


def emit_with[Code](kernel: Kernel, look_up: LookUp, emit: Callable[[Knobs | None], Code]) -> Code:
    """Call `emit` with the knobs that are found for the kernel if they fit, and otherwise with None."""

    def fitting(each: Kernel) -> Knobs:
        knobs = look_up(each)
        return (knobs and in_space(knobs, each.space())) or {}

    knobs = kernel.loop.by_stage(fitting) if kernel.loop and kernel.alternatives else fitting(kernel)
    if knobs:
        with contextlib.suppress(RelayqError):
            return emit(knobs)
    return emit(None)

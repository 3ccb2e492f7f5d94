"""How a module stores the keys and values of attention: in pages of 64 tokens.

A state is `[pages, samples, width]`, and every cache that grows in step with the others has its part of the
width. So a longer state only has more pages, and no address depends on how many there are. In that part, each
group of heads has its keys as `[depth, 64]` and then its values as `[64, pitch]`.
"""

from typing import Any, NamedTuple

import numpy as np

PAGE = 64
# Rows of values are padded to a multiple of this, which is whole vectors on every CPU.
_ROW_UNIT = 16


def pages_for(tokens: Any) -> Any:
    return (tokens + (PAGE - 1)) // PAGE


class CacheShape(NamedTuple):
    groups: int
    depth: int
    value_depth: int

    @property
    def pitch(self) -> int:
        return self.value_depth + -self.value_depth % _ROW_UNIT

    @property
    def group_width(self) -> int:
        return PAGE * (self.depth + self.pitch)

    @property
    def width(self) -> int:
        return self.groups * self.group_width

    def key(self, group: Any, slot: Any, channel: Any) -> Any:
        """The place of one number within the cache's part of a page."""
        return group * self.group_width + channel * PAGE + slot

    def value(self, group: Any, slot: Any, channel: Any) -> Any:
        return group * self.group_width + self.depth * PAGE + slot * self.pitch + channel

    def indices(self, start: int, samples: int, tokens: int) -> list[Any]:
        """What picks a state's keys, and what picks its values, as `[samples, groups, tokens, depth]`."""
        picks = []
        for place, depth in ((self.key, self.depth), (self.value, self.value_depth)):
            sample, group, token, channel = np.indices((samples, self.groups, tokens, depth), sparse=True)
            picks.append((token // PAGE, sample, start + place(group, token % PAGE, channel)))
        return picks

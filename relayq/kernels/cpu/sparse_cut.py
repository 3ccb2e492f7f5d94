"""How the conv that skips zeros cuts up its work, and how long it takes beside the direct kernel."""

import math
from dataclasses import dataclass

from relayq.graph.layer import Layer
from relayq.graph.sizes import ceil_div, typical
from relayq.kernels.cpu.conv import L1_BYTES, Reduction
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.tiles import Blocks

MASK_BITS = 64

# These were measured on a Zen 5. Times are shares of the direct kernel's.
# By whether words have four values or two: the time for data that is all zeros, and what other data adds.
_LEAST_TIME, _WORD_TIME = {4: 0.17, 2: 0.2}, {4: 0.88, 2: 0.75}
_ZERO_PAIRS_EXPONENT = (
    0.68  # from the share of zero fours to that of zero pairs; 0.5 if they were independent
)
_TIME_FOR_A_MISSING_VECTOR = 0.07
_FETCH_IN_PIXELS = 2  # Fetching the weights takes as long as multiplying so many pixels by them.
_SLAB_START_IN_WORDS = 4  # Likewise for starting a slab, in words.
_USUAL_SLAB_START = 0.1  # what the least time already holds of that


@dataclass(frozen=True)
class Cut:
    """How the work is cut: filters into blocks of `vectors`, and each run of the sum into slabs of words."""

    layer: Layer
    isa: type[Isa]

    @property
    def word(self) -> int:
        """The values in a word of the data."""
        return 4 // self.isa.parts

    @property
    def reduction(self) -> Reduction:
        return Reduction.of(self.layer)

    @property
    def words(self) -> int:
        """In each run."""
        return self.reduction.length // self.word

    @property
    def vectors(self) -> int:
        """A quarter of the registers for each pixel, or somewhat more if that makes one block of all."""
        total, most = ceil_div(self.layer.shape[-1], self.isa.lanes), self.isa.registers * 3 // 8
        return total if total <= most else ceil_div(total, ceil_div(total, self.isa.registers // 4))

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.layer.shape[-1], self.vectors, self.isa.lanes)

    @property
    def pixels(self) -> int:
        return math.prod(self.layer.shape[:-1])

    def slab(self, most_bytes: int) -> int:
        """The words of a slab, so that a run is cut evenly."""
        most = min(most_bytes // (4 * self.blocks.size), MASK_BITS)
        even = ceil_div(self.words, ceil_div(self.words, most))
        return min(ceil_div(even, 8) * 8, self.words)

    def time_over_direct(self, density: float) -> float:
        """`density` is the share of the groups of four channels that are not all zero."""
        nonzero_words = density if self.word == 4 else 1 - (1 - density) ** _ZERO_PAIRS_EXPONENT
        missing_vectors = max(self.isa.registers // 4 - self.vectors, 0)
        for_narrow_blocks = 1 + _TIME_FOR_A_MISSING_VECTOR * missing_vectors
        for_fetching_weights = 1 + _FETCH_IN_PIXELS / typical(self.pixels)
        for_short_slabs = max(_SLAB_START_IN_WORDS / self.slab(L1_BYTES) - _USUAL_SLAB_START, 0)
        multiplying = _LEAST_TIME[self.word] + nonzero_words * _WORD_TIME[self.word]
        return multiplying * for_narrow_blocks * for_fetching_weights + for_short_slabs

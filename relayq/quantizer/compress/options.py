"""The validated options of `compress_weights`."""

from dataclasses import dataclass
from numbers import Integral, Real

from relayq.config import check_choice, check_flag
from relayq.errors import RelayqError
from relayq.graph.packed import DEPTH_UNIT, whole_words
from relayq.numerics.groups import GroupScheme

BITS = {"int8": 8, "int4": 4}
PER_CHANNEL = -1
DEFAULT_GROUP = {8: PER_CHANNEL, 4: 128}


@dataclass(frozen=True)
class Options:
    dtype: str = "int4"
    group_size: int | None = None
    symmetric: bool = False
    ratio: float = 1.0
    embeddings: str | None = None
    awq: bool = True
    error_feedback: bool = True
    max_divergence: float | None = None

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, tuple(BITS))
        if self.embeddings is not None:
            check_choice("embeddings", self.embeddings, tuple(BITS))
        size = self.group_size
        in_words = isinstance(size, Integral) and size > 0 and size % DEPTH_UNIT == 0
        if not (in_words or size is None or size == PER_CHANNEL):
            raise RelayqError(
                f"The group size must be a multiple of {DEPTH_UNIT}, or -1 for a whole channel, not {size!r}."
            )
        if isinstance(self.ratio, bool) or not isinstance(self.ratio, Real) or not 0 <= self.ratio <= 1:
            raise RelayqError(f"ratio is the share of weights in int4, from 0 to 1, not {self.ratio!r}.")
        if self.ratio < 1 and self.dtype != "int4":
            raise RelayqError("ratio mixes int8 layers in among int4 ones. Use it with int4.")
        budget = self.max_divergence
        if budget is not None and (
            isinstance(budget, bool) or not isinstance(budget, Real) or not float(budget) > 0
        ):
            raise RelayqError(f"max_divergence must be a positive number, such as 0.1, not {budget!r}.")
        for name in ("symmetric", "awq", "error_feedback"):
            check_flag(name, getattr(self, name))

    def scheme(self, dtype: str, depth: int) -> GroupScheme:
        """`group_size` is for the weights of `self.dtype`. Any others take their own default."""
        bits = BITS[dtype]
        size = self.group_size if self.group_size and dtype == self.dtype else DEFAULT_GROUP[bits]
        whole = whole_words(depth)
        return GroupScheme(bits, whole if size == PER_CHANNEL else min(int(size), whole), self.symmetric)

"""The figures of an evaluation, added up one batch at a time."""

import heapq
import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from relayq.errors import RelayqError
from relayq.numerics.error import SpreadMeter, decibels

logger = logging.getLogger("relayq")

WORST_SAMPLES = 5


@dataclass(frozen=True)
class OutputError:
    """Against the reference. A float output has the first three, and any other the share that `changed`."""

    name: str
    error: float | None = None
    sqnr_db: float | None = None
    largest_difference: float | None = None
    changed: float | None = None


@dataclass(frozen=True)
class BadSample:
    """`badness` is its worst output's relative error, or with no reference, the rank of its label."""

    name: str
    badness: float
    label: int | None
    answer: int | None
    reference_answer: int | None


@dataclass(frozen=True)
class Evaluation:
    """Shares run from 0 to 1. What needs labels, classes or a reference is None without them."""

    samples: int
    top1: float | None
    top5: float | None
    reference_top1: float | None
    changed: float | None
    outputs: tuple[OutputError, ...]
    worst: tuple[BadSample, ...]
    median_ms: float
    samples_per_second: float
    other_sizes: int = 0
    """The samples for which a result has another size than the reference's, and counts as wholly wrong."""

    @property
    def drop(self) -> float | None:
        """The top-1 that is lost against the reference."""
        return None if self.top1 is None or self.reference_top1 is None else self.reference_top1 - self.top1

    @property
    def error(self) -> float | None:
        """That of the worst float output."""
        return max((each.error for each in self.outputs if each.error is not None), default=None)

    def as_json(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self), "drop": self.drop}


@dataclass
class _OutputMeter:
    meter: SpreadMeter = field(default_factory=SpreadMeter)
    largest: float = 0.0
    different: int = 0
    whole_numbers: int = 0

    def add(self, expected: np.ndarray, found: np.ndarray) -> None:
        if expected.dtype.kind != "f":
            self.different += int(np.sum(expected != found))
            self.whole_numbers += expected.size
            return
        self.meter.add(expected, found)
        finite = np.isfinite(expected)
        differences = np.nan_to_num(
            np.abs(expected[finite] - found[finite]), nan=float(np.finfo("float32").max)
        )
        self.largest = max(self.largest, float(differences.max(initial=0)))

    def result(self, name: str) -> OutputError:
        if self.whole_numbers:
            return OutputError(name, changed=self.different / self.whole_numbers)
        return OutputError(name, self.meter.relative, decibels(self.meter.relative), self.largest)


class Scores:
    """`name_of` names a sample by its number. `class_names` are those that labels were numbered from."""

    def __init__(
        self, name_of: Callable[[int], str], class_names: Sequence[str], open_outputs: Container[int] = ()
    ) -> None:
        """An output whose number is among the `open_outputs` may have another size than the reference's."""
        self.name_of, self.class_names, self.open_outputs = name_of, class_names, open_outputs
        self.samples = self.other_sizes = 0
        self.hits: dict[str, int] = {}
        self.meters: list[_OutputMeter] = []
        self.worst: list[BadSample] = []

    def add(
        self, found: Sequence[np.ndarray], expected: Sequence[np.ndarray], labels: np.ndarray | None
    ) -> None:
        """Each output has a row for each sample. `expected` is empty if there is no reference."""
        count = len(found[0])
        ranked, reference = _ranked_classes(found), _ranked_classes(expected)
        labels = self._usable(labels, found)
        badness = np.zeros(count)
        if ranked is not None and labels is not None:
            self._count("top1", ranked[:, 0] == labels)
            if ranked.shape[1] > 1:
                self._count("top5", ranked[:, :5] == labels[:, None])
            badness = np.sum(np.cumsum(ranked == labels[:, None], axis=1) == 0, axis=1)
        if ranked is not None and reference is not None:
            self._count("changed", ranked[:, 0] != reference[:, 0])
            if labels is not None:
                self._count("reference_top1", reference[:, 0] == labels)
        if expected:
            has_other_size = any(x.shape != y.shape for x, y in zip(found, expected, strict=False))
            badness = np.maximum(self._compare(expected, found), has_other_size)
            self.other_sizes += count * has_other_size

        def of_sample(values: np.ndarray | None, row: int) -> int | None:
            return None if values is None else int(np.ravel(values[row])[0])

        for row in np.flatnonzero(badness).tolist():
            classes = (of_sample(values, row) for values in (labels, ranked, reference))
            self.worst.append(BadSample(self.name_of(self.samples + row), float(badness[row]), *classes))
        self.worst = heapq.nlargest(WORST_SAMPLES, self.worst, key=lambda sample: sample.badness)
        self.samples += count

    def result(self, output_names: Sequence[str], call_seconds: Sequence[float]) -> Evaluation:
        shares = {name: count / self.samples for name, count in self.hits.items()}
        errors = [meter.result(name) for meter, name in zip(self.meters, output_names, strict=False)]
        return Evaluation(
            samples=self.samples,
            **{name: shares.get(name) for name in ("top1", "top5", "reference_top1", "changed")},
            outputs=tuple(errors or map(OutputError, output_names)),
            worst=tuple(self.worst),
            median_ms=1e3 * float(np.median(call_seconds)),
            samples_per_second=self.samples / sum(call_seconds),
            other_sizes=self.other_sizes,
        )

    def _count(self, name: str, hits: np.ndarray) -> None:
        self.hits[name] = self.hits.get(name, 0) + int(hits.sum())

    def _compare(self, expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> np.ndarray:
        """Returns each sample's error in its worst output."""
        found = [
            _all_wrong(exact) if i in self.open_outputs and x.shape != exact.shape else x
            for i, (x, exact) in enumerate(zip(found, expected, strict=False))
        ] + list(found[len(expected) :])
        shapes = [[x.shape[1:] for x in outputs] for outputs in (found, expected)]
        if shapes[0] != shapes[1]:
            raise RelayqError(
                f"The module's outputs have shapes {shapes[0]}, and the reference's {shapes[1]}. "
                "Give the model that the module was compiled from."
            )
        self.meters = self.meters or [_OutputMeter() for _ in found]
        for meter, exact, approximate in zip(self.meters, expected, found, strict=True):
            meter.add(exact, approximate)
        return np.max([list(map(_sample_error, *pair)) for pair in zip(expected, found, strict=True)], axis=0)

    def _usable(self, labels: np.ndarray | None, outputs: Sequence[np.ndarray]) -> np.ndarray | None:
        """The labels, unless they cannot be matched with the model's classes."""
        if labels is None:
            return None
        scores = _class_scores(outputs)
        classes = None if scores is None else scores.shape[1]
        if _ranked_classes(outputs) is None:
            reason = "no output has one score for each class"
        elif self.class_names and classes not in (None, len(self.class_names)):
            reason = (
                f"the data names {len(self.class_names)} classes and the model has {classes}, so their "
                "numbers are unknown. Name the classes by their numbers"
            )
        else:
            for row in np.flatnonzero((labels < 0) | (labels >= (classes or np.inf)))[:1]:
                raise RelayqError(
                    f"The label of {self.name_of(self.samples + row)} is {labels[row]}, but classes are "
                    f"numbered from 0{f' to {classes - 1}' if classes else ''}."
                )
            return labels
        if not self.samples:
            logger.warning("The labels are not used: %s.", reason)
        return None


def _all_wrong(expected: np.ndarray) -> np.ndarray:
    """What stands for a result of another size."""
    return np.zeros_like(expected) if expected.dtype.kind == "f" else ~expected


def _class_scores(outputs: Sequence[np.ndarray]) -> np.ndarray | None:
    """The first float output that is one vector for each sample."""
    vectors = (x for x in outputs if x.dtype.kind == "f" and sum(n > 1 for n in x.shape[1:]) == 1)
    return next((x.reshape(len(x), -1) for x in vectors), None)


def _ranked_classes(outputs: Sequence[np.ndarray]) -> np.ndarray | None:
    """Each sample's classes, the likeliest first. A model that returns only its answer has one."""
    if (scores := _class_scores(outputs)) is not None:
        return np.argsort(-scores, axis=1, kind="stable")
    return next((x.reshape(-1, 1) for x in outputs if x.dtype.kind in "iu" and x.size == len(x)), None)


def _sample_error(expected: np.ndarray, found: np.ndarray) -> float:
    if expected.dtype.kind == "f":
        return SpreadMeter().add(np.ravel(expected), np.ravel(found)).relative
    return float(np.mean(expected != found)) if expected.size else 0.0

"""The tuning log, on both hosts: AutoTVM's format, one JSON record a line.

A record's task is "relayq.<kernel name>" and its one argument describes the kernel and the machine, so it
can match no other. A build takes each kernel's fastest record. What the search merely tried is filed under
the task `TRIAL`, which no build asks for.
"""

import json
import logging
import math
import os
import statistics
import time
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm

from relayq.errors import RelayqError
from relayq.files import PathLike
from relayq.graph import codec
from relayq.graph.layer import Layer
from relayq.hosts.lowering import read_kernel
from relayq.kernels.kernel import Kernel, Knobs, Space, import_backend
from relayq.kernels.knobs import PREFIX, in_space, ordered_space
from relayq.kernels.loop import Loop

logger = logging.getLogger("relayq")

TRIAL = PREFIX + "trial"

_VERSION = 0.2
_FAILED = (1e9,), 4  # AutoTVM's costs and error number for a candidate that did not run.
_START = b'{"input": ['


@dataclass(frozen=True)
class Record:
    """`seconds` is infinite for a failure. Records of TVM's own tasks have no `description` or `knobs`."""

    task: str
    description: str
    knobs: Knobs
    seconds: float
    line: str


def make_record(kernel: Kernel, knobs: Knobs, seconds: float, target: Any, trial: bool = False) -> Record:
    space = ordered_space(kernel)
    task = TRIAL if trial else PREFIX + kernel.name
    costs, error = ((seconds,), 0) if math.isfinite(seconds) else _FAILED
    entities = [(name, "ot", knobs[name]) for name in space]
    row = {
        "input": (_target_text(target), task, [kernel.description], {}),
        "config": {"index": _config_number(knobs, space), "code_hash": None, "entity": entities},
        "result": (costs, error, 0, time.time()),
        "version": _VERSION,
        "tvm_version": tvm.__version__,
    }
    return _parse(json.dumps(row))


def _target_text(target: Any) -> str:
    """As much of a target as AutoTVM matches records by."""
    arch = f" -arch={target.attrs['arch']}" if target.kind.name == "cuda" else ""
    return f"{target.kind.name} -keys={','.join(map(str, target.keys))}{arch}"


def _config_number(knobs: Knobs, space: Space) -> int:
    number = 0
    for name in reversed(list(space)):
        number = number * len(space[name]) + space[name].index(knobs[name])
    return number


def _parse(line: str) -> Record:
    row = json.loads(line)
    (_, task, arguments, _), (costs, error, *_) = row["input"], row["result"]
    seconds = math.inf if error else statistics.fmean(costs)
    if row["version"] != _VERSION or not seconds >= 0:
        raise ValueError("not a record of this format")
    if not task.startswith(PREFIX):
        return Record(task, "", {}, seconds, line)
    if '"core":{"@":"Loop"' in str(arguments[0]):
        arguments[0] = _with_own_loop(arguments[0])
        line = json.dumps(row)
    knobs = {name: value for name, _, value in row["config"]["entity"]}
    return Record(task, str(arguments[0]), knobs, seconds, line)


def _with_own_loop(description: str) -> str:
    """Release 0.1.0 described a recurrence's loop as the core of its layer."""
    kernel = json.loads(description)
    import_backend(kernel["name"])
    layer = kernel["layer"]
    old, result = layer["core"], codec.loads(json.dumps(layer["result"]))
    parts = {name: codec.loads(json.dumps(old.get(name, []))) for name in ("stages", "start", "scratch")}
    whole = Layer.without_program(codec.loads(json.dumps(layer["inputs"])), result)
    machine = parts["start"][0].kernel.machine
    return Kernel(kernel["name"], whole, machine, loop=Loop(result.shape[0] - 1, **parts)).description


def read(path: PathLike) -> list[Record]:
    """The log's records. Other lines are skipped: with a warning, unless a kill cut the last short."""
    try:
        # Joining logs leaves byte order marks in the middle.
        lines = [line.lstrip("\ufeff") for line in Path(path).read_text("utf-8", "replace").split("\n")]
    except OSError as error:
        raise RelayqError(f"Cannot read the tuning log {path}: {error.strerror}.") from None
    records, skipped = [], {}
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith("#"):
            try:
                records.append(_parse(line))
            except (ValueError, TypeError, LookupError, AttributeError):
                skipped[number] = line
    if not records and not all(_starts_a_record(line.encode()) for line in skipped.values()):
        raise RelayqError(f"{path} is not a tuning log. Name one, or a new file to tune into.")
    if damaged := sorted(skipped.keys() - {len(lines)}):
        logger.warning(
            "%s: skipped %d damaged line(s), the first at line %d.", path, len(damaged), damaged[0]
        )
    return records


def append(path: PathLike, records: Iterable[Record]) -> None:
    """Add records, in place of a last one that was cut short, which stock AutoTVM could not read past."""
    try:
        with Path(path).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read() not in (b"", b"\n"):
                file.seek(0)
                last = file.read().rpartition(b"\n")[2]
                if _starts_a_record(last) and not _is_json(last):
                    file.truncate(file.tell() - len(last))
                else:
                    file.write(b"\n")
            file.write("".join(f"{record.line}\n" for record in records).encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise RelayqError(f"Cannot write the tuning log {path}: {error.strerror}.") from None


def _starts_a_record(line: bytes) -> bool:
    return _START.startswith(line[: len(_START)])


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def for_building(records: Iterable[Record]) -> list[Record]:
    """The fastest record of each kernel among those that still fit it, and all those of TVM's own tasks."""
    stock: list[Record] = []
    fastest: dict[str, Record] = {}
    for record in sorted(records, key=lambda record: record.seconds):
        if record.task == TRIAL or record.seconds == math.inf or record.description in fastest:
            continue
        if not record.description:
            stock.append(record)
        elif _fits(record):
            fastest[record.description] = record
    return [*fastest.values(), *stock]


def warn_of_unused(path: PathLike, records: Sequence[Record], built: Set[str]) -> None:
    """`built` has the descriptions of the kernels that a build made."""
    tuned = {
        record.description for record in records if record.task != TRIAL and record.seconds < math.inf
    } - {""}
    applied = {record.description for record in for_building(records)} & built
    if unused := len(tuned - applied):
        logger.warning(
            "%s: %d of its %d tuned kernels are not in this build. They are for another model, target or "
            "release.",
            *(path, unused, len(tuned)),
        )


def _fits(record: Record) -> bool:
    try:
        kernel = read_kernel(record.description)
        return record.task == PREFIX + kernel.name and bool(in_space(record.knobs, kernel.space()))
    except Exception:  # Another release wrote it, and may describe kernels in any way.
        return False

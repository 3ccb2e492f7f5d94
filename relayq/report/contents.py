"""The facts of a report: the layer table, joined with what calibration measured and what the build chose."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import relayq
from relayq.errors import RelayqError
from relayq.files import PathLike, atomic_write, check_writable
from relayq.graph.node import LayerInfo, int8_share
from relayq.report import page
from relayq.runtime.installed import host_name

if TYPE_CHECKING:
    from relayq.library import Library
    from relayq.quantizer.findings import Findings, LayerFindings
    from relayq.runtime.timing import KernelTime

VERSION = 1
TIMING_SECONDS = 1.0


@dataclass(frozen=True)
class LayerRow:
    """`kernel` is None for a layer that TVM runs itself."""

    info: LayerInfo
    findings: LayerFindings | None = None
    kernel: str | None = None
    time_ms: float | None = None

    @property
    def is_float(self) -> bool:
        return self.info.precision.startswith("float")

    @property
    def sqnr_db(self) -> float | None:
        return self.findings.sqnr_db if self.findings else None

    @property
    def accumulated_sqnr_db(self) -> float | None:
        return self.findings.accumulated_sqnr_db if self.findings else None

    def as_json(self) -> dict[str, Any]:
        from_table = ("index", "name", "op", "shape", "macs", "precision", "reason")
        own = ("kernel", "sqnr_db", "accumulated_sqnr_db", "time_ms")
        return {key: getattr(self.info if key in from_table else self, key) for key in from_table + own}


@dataclass(frozen=True, kw_only=True)
class Report:
    """`kernels_ms` also counts kernels that belong to no layer. It is None if the module cannot run here."""

    model: str
    host: str
    target: str
    layers: tuple[LayerRow, ...]
    findings: Findings | None
    kernels_ms: float | None
    module_bytes: int | None = None
    preprocessing: str | None = None

    @property
    def int8_share(self) -> float:
        return int8_share([layer.info for layer in self.layers])

    @property
    def float_layers(self) -> list[LayerRow]:
        return [layer for layer in self.layers if layer.is_float]

    def as_json(self) -> dict[str, Any]:
        own = ("model", "host", "target", "module_bytes", "kernels_ms", "int8_share", "preprocessing")
        measured = (
            "mode",
            "samples",
            "held_back",
            "error",
            "changed",
            "answers",
            "budget",
            "skip_conv_layers",
            "skip_layers",
            "weight_only",
        )
        return {
            "version": VERSION,
            **{key: getattr(self, key) for key in own},
            "calibration": {key: getattr(self.findings, key) for key in measured} if self.findings else None,
            "layers": [layer.as_json() for layer in self.layers],
        }

    def write(self, path: PathLike) -> None:
        """As JSON or as a page, by the suffix of `path`."""
        check_report_path(path)
        is_json = Path(path).suffix.lower() == ".json"
        content = json.dumps(self.as_json(), indent=2) + "\n" if is_json else page.render(self)
        with atomic_write(path) as draft:
            draft.write_text(content, encoding="utf-8", errors="replace")


def check_report_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".json", ".html", ".htm"):
        raise RelayqError(f"The report {path} must end in .json or .html.")
    check_writable(path)


def make_report(qmod: Any, library: Library, model: str = "model") -> Report:
    """The report on a quantized module and on what `relayq.build` made of it."""
    findings, manifest, times = relayq.findings(qmod), library.manifest, _time_kernels(library)
    measured = {layer.order: layer for layer in findings.layers} if findings else {}
    # A layer may take several kernels; the one that multiplies most names it.
    by_work = sorted(manifest.calls_here(), key=lambda call: manifest.kernels[call[1]]["macs"])
    kernels = {order: manifest.kernels[symbol]["name"] for _, symbol, _, order in by_work}
    kernels |= {order: manifest.kernels[symbol]["name"] for order, symbol in manifest.chained}
    spent: dict[int | None, float] = {}
    for time in times or ():
        spent[time.order] = spent.get(time.order, 0) + 1e3 * time.seconds
    return Report(
        model=model,
        host=host_name(),
        target=_short_name(library.targets),
        layers=tuple(
            LayerRow(info, measured.get(info.order), kernels.get(info.order), spent.get(info.order))
            for info in relayq.layers(qmod)
        ),
        findings=findings,
        kernels_ms=None if times is None else sum(spent.values()),
    )


def _short_name(targets: Sequence[Any]) -> str:
    """As `--target` takes it."""
    kind = targets[0].kind.name
    if kind == "cuda":
        return f"cuda:{targets[0].attrs['arch']}"
    return f"cpu:{','.join(x.attrs.get('mcpu', 'generic') for x in targets)}" if kind == "llvm" else kind


def _time_kernels(library: Library) -> list[KernelTime] | None:
    try:
        model = library.model
        once = model.time_kernels(1)
    except RelayqError:  # It was cross-compiled, or cannot be timed kernel by kernel.
        return None
    rounds = min(int(TIMING_SECONDS / (sum(time.seconds for time in once) or 1)), 20)
    return model.time_kernels(rounds) if rounds else once

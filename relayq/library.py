"""What `build` returns: a compiled module, to export or to run at once."""

import functools
import shutil
import tempfile
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from relayq import hosts
from relayq.errors import RelayqError
from relayq.files import PathLike, atomic_write, check_writable
from relayq.graph import Graph
from relayq.graph.state import TEXT, output_names
from relayq.hosts import lowering
from relayq.hosts import target as targets
from relayq.hosts.cpu_check import for_generations
from relayq.hosts.linkers import cross_compiler
from relayq.passes.stream_step import stream_step
from relayq.runtime.model import Model, load
from relayq.runtime.threads import POOL_SOURCE
from relayq.tuning.api import apply_log


class Library:
    """`compiled` is TVM's own object: what `relay.build` or `tvm.compile` returns.

    Several `targets` are generations of CPU, the most demanding first. `target` is the least.
    """

    def __init__(self, graph: Graph, target: Any, log: Any = None, tensor_cores: bool = True) -> None:
        self.targets = targets.parse_all(target, tensor_cores)
        self.target = self.targets[-1]
        model = graph
        graph, plan = stream_step(model, in_place=targets.has_kernels(self.target))
        names = output_names(graph)
        tuned = apply_log(log) if log else nullcontext()
        with for_generations(self.targets), lowering.collect_manifests() as self.manifest, tuned:
            self._summary = replace(
                lowering.manifest_for(self.target),
                inputs=[lowering.port(x.name, x.type) for x in graph.inputs],
                outputs=[lowering.port(name, x.type) for name, x in zip(names, graph.outputs, strict=False)],
                open_inputs=lowering.open_inputs((*model.inputs, *graph.inputs)),
                preprocessing=graph.attrs.get("preprocessing"),
                stream=asdict(plan) if plan else None,
                text_settings=model.attrs.get(TEXT) if plan else None,
            )
            self.compiled = _build(graph, self.target)
        self.manifest.add(self._summary)

    def export_library(self, path: PathLike, **options: Any) -> None:
        """Write a library that TVM's runtime loads. If this fails, an older file at `path` stays whole.

        `options` are those of TVM's `export_library`, such as `cc` for a cross compiler.
        """
        check_writable(path)
        needs_linker = Path(path).suffix != ".tar" and not {"cc", "fcompile"} & set(options)
        if needs_linker and targets.is_foreign(self.target):
            options["cc"] = cross_compiler(targets.triple(self.target))
        if Path(path).suffix != ".tar" and "fcompile" not in options:
            options.setdefault("options", ["-Wl,--strip-debug"])
        # On a full disk LLVM ends the process, so it must not have begun anything in the user's folder.
        with tempfile.TemporaryDirectory(prefix="relayq-") as folder:
            linked = Path(folder, Path(path).name)
            options["addons"] = [*(options.get("addons") or ()), *map(str, self._own_sources(Path(folder)))]
            try:
                self.compiled.export_library(str(linked), **options)
            except RuntimeError as error:
                reasons = [line for line in str(error).splitlines() if line.strip()]
                reason = next((line for line in reasons if ": " in line), reasons[-1])
                raise RelayqError(f"Cannot link {path}: {reason}") from error
            with atomic_write(path) as draft:
                shutil.copy(linked, draft)

    def _own_sources(self, folder: Path) -> list[Path]:
        """What is linked in beside TVM's code: the summary, and on a CPU the thread pool."""
        summary = folder / "relayq_manifest.c"
        summary.write_text(self._summary.c_source(), "ascii")
        has_pool = self.target.kind.name == "llvm" and "linux" in targets.triple(self.target)
        return [summary, POOL_SOURCE] if has_pool else [summary]

    @functools.cached_property
    def model(self) -> Model:
        """The module, running in this process."""
        if targets.is_foreign(self.target):
            raise RelayqError("This module is for another kind of CPU. Export it, and run it there.")
        self.manifest.check_cpu("This module")
        with tempfile.TemporaryDirectory(prefix="relayq-") as folder:
            self.export_library(Path(folder, "model.so"))
            return load(Path(folder, "model.so"))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        return self.model(*arrays, **named)


def _build(graph: Graph, target: Any) -> Any:
    try:
        return hosts.current().build(graph, target)
    except (RuntimeError, ValueError) as error:
        if targets.has_kernels(target) or isinstance(error, RelayqError):
            raise
        reason = str(error).strip().splitlines()[-1].rpartition("is false: ")[2]
        raise RelayqError(f"This TVM cannot build for {target.kind.name}: {reason}") from error

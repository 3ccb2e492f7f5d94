"""What `build` returns: a compiled module, to export or to run at once."""

import functools
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from relayq import hosts
from relayq.errors import RelayqError
from relayq.files import PathLike, atomic_write, check_writable
from relayq.graph import Graph
from relayq.hosts import lowering
from relayq.hosts import target as targets
from relayq.runtime.manifest import Manifest
from relayq.runtime.model import Model, load
from relayq.runtime.threads import POOL_SOURCE
from relayq.tuning.api import apply_log


class Library:
    """`compiled` is TVM's own object: what `relay.build` or `tvm.compile` returns."""

    def __init__(self, graph: Graph, target: Any, log: Any = None) -> None:
        self.target = target
        names = graph.attrs.get("output_names") or map("output{}".format, range(len(graph.outputs)))
        self._summary = Manifest(
            cpu_flags=targets.cpu_flags(target),
            inputs=[lowering.port(x.name, x.type) for x in graph.inputs],
            outputs=[lowering.port(name, x.type) for name, x in zip(names, graph.outputs, strict=False)],
            device=targets.device(target),
            preprocessing=graph.attrs.get("preprocessing"),
        )
        tuned = apply_log(log) if log else nullcontext()
        with lowering.collect_manifests() as self.manifest, tuned:
            self.compiled = hosts.current().build(graph, target)
        self.manifest.add(self._summary)

    def export_library(self, path: PathLike, **options: Any) -> None:
        """Write a library that TVM's runtime loads. If this fails, an older file at `path` stays whole.

        `options` are those of TVM's `export_library`, such as `cc` for a cross compiler.
        """
        check_writable(path)
        linker = targets.cross_compiler(self.target)
        if linker and Path(path).suffix != ".tar" and not {"cc", "fcompile"} & set(options):
            if not shutil.which(linker):
                raise RelayqError(
                    f"Linking for this target needs {linker}. Install it, or export a .tar file."
                )
            options["cc"] = linker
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
        return [summary, POOL_SOURCE] if self._summary.device == "cpu" else [summary]

    @functools.cached_property
    def model(self) -> Model:
        """The module, running in this process."""
        if targets.cross_compiler(self.target):
            raise RelayqError("This module is for another kind of CPU. Export it, and run it there.")
        self.manifest.check_cpu("This module")
        with tempfile.TemporaryDirectory(prefix="relayq-") as folder:
            self.export_library(Path(folder, "model.so"))
            return load(Path(folder, "model.so"))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        return self.model(*arrays, **named)

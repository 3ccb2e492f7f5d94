"""What tuning needs of a host. `relay_tuner.py` and `relax_tuner.py` are the two modules that provide it."""

import importlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from relayq import hosts
from relayq.runtime.installed import host_name

if TYPE_CHECKING:
    from relayq.tuning.devices import Devices
    from relayq.tuning.jobs import Job, Timer
    from relayq.tuning.log import Record


class Workers(Protocol):
    """Processes that compile and run. In place of each result that fails there is its error message."""

    def __init__(self, target: Any, devices: "Devices", builders: int, folder: Path) -> None: ...

    def build(self, modules: Sequence[Any]) -> list[Path | str]:
        """A library in `folder` for each module of TIR."""

    def run(self, work: Sequence["Job"]) -> list[list[float] | str]:
        """Each job's times. A failure may leave a GPU unusable, so later jobs get new processes."""

    def close(self) -> None: ...


class Tuner(Protocol):
    Workers: type[Workers]

    def applied(self, records: Sequence["Record"]) -> AbstractContextManager[Any]:
        """The scope in which the host's builds use these records."""

    def network_timer(self, module: Any, device: Any, inputs: Mapping[str, Any]) -> "Timer":
        """Times a few runs of a network that an RPC session has loaded."""


def current_tuner() -> Tuner:
    hosts.current()
    glue: Any = importlib.import_module(f"relayq.tuning.{host_name()}_tuner")
    return glue

"""Where kernels are timed: on this machine, or on the devices of an RPC tracker."""

import logging
import os
import re
import socket
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from threading import Thread
from typing import Any

import tvm.rpc

from relayq import hosts, system
from relayq.errors import RelayqError
from relayq.hosts import target as targets
from relayq.runtime.cuda.toolkit import require_gpu
from relayq.runtime.manifest import missing_flags
from relayq.runtime.threads import thread_count

_JOB_SECONDS = 600  # After this long a job, with its wait for a free device, counts as hung.
_TRACKER_SECONDS = 10


@dataclass(frozen=True)
class Devices:
    """The `count` that a tracker lends under `key`, or with no tracker this machine, on so many threads."""

    threads: int = 1
    tracker: tuple[str, int] | None = None
    key: str = ""
    count: int = 1

    def prepare_worker(self) -> None:
        hosts.current()  # It adds CUDA.
        logging.disable(logging.INFO)  # TVM announces each library that it loads.
        os.environ["TVM_NUM_THREADS"] = str(self.threads)

    def connect(self) -> Any:
        """A session for one job. This machine's is within the worker, so that nothing listens on any port."""
        system.end_process_after(_JOB_SECONDS)  # `Job.measure` lifts it.
        if self.tracker is None:
            return tvm.rpc.LocalSession()
        with closing(tvm.rpc.connect_tracker(*self.tracker)) as tracker:
            return tracker.request(self.key, session_timeout=_JOB_SECONDS)


def find(target: Any, threads: int | None, tracker: str | None, key: str | None) -> Devices:
    if tracker is None and key is None:
        if targets.device(target) == "cuda":
            require_gpu()
        if targets.is_foreign(target) or missing_flags(targets.cpu_flags(target)):
            raise RelayqError(
                "Tuning runs the kernels, and this CPU cannot run code for that target. "
                "Tune on a machine that can, or through an RPC tracker."
            )
        return Devices(thread_count(threads))
    address = re.fullmatch(r"\[?(.+?)\]?:(\d{1,5})", str(tracker))
    if not address or not key:
        raise RelayqError("Remote tuning needs both the tracker, as HOST:PORT, and the key of its devices.")
    if threads is not None:
        raise RelayqError("threads is for this machine. Start the device's server with TVM_NUM_THREADS set.")
    host, port = address[1], int(address[2])
    keys = _keys(host, port)
    if key not in keys:
        listed = ", ".join(map(repr, sorted(set(keys)))) or "none"
        raise RelayqError(f"The tracker at {tracker} has no device with the key {key!r}. It has: {listed}.")
    return Devices(tracker=(host, port), key=key, count=keys.count(key))


def _keys(host: str, port: int) -> list[str]:
    """The key of each device. TVM's client has no timeout, so it asks from a thread that may be left."""
    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            socket.create_connection((host, port)).close()  # Refused, TVM's client would retry for a minute.
            with closing(tvm.rpc.connect_tracker(host, port)) as tracker:
                answer.set_result(tracker.summary())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=ask, daemon=True).start()
    try:
        servers = answer.result(_TRACKER_SECONDS)["server_info"]
    except (OSError, RuntimeError, OverflowError) as error:
        raise RelayqError(
            f"No RPC tracker answers at {host}:{port} ({str(error) or 'timed out'}). "
            "Start one with `python -m tvm.exec.rpc_tracker`."
        ) from None
    return [server["key"].removeprefix("server:") for server in servers]

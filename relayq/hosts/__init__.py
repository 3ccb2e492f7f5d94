"""The two TVMs behind one interface. Importing this package imports neither."""

import functools
from typing import TYPE_CHECKING, Any

from relayq.hosts.installed import import_host

if TYPE_CHECKING:
    from relayq.hosts.protocol import Host


@functools.cache
def current() -> "Host":
    """The host for the installed TVM, with relayq's ops registered in it."""
    host: Any = import_host()
    return host

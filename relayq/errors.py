"""The one exception that relayq raises for input it cannot use."""


class RelayqError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""

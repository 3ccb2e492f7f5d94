"""The exception for input that relayq cannot use, and the one by which a rule declines an op."""


class RelayqError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


class Declined(Exception):
    """A rule or a constructor of the graph does not cover this use of its op. The message may say why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)

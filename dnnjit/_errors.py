"""The exceptions that dnnjit raises."""

from collections.abc import Sequence


class Error(RuntimeError):
    """The base of every dnnjit error."""


class GraphError(Error):
    """A graph, or the data given to one, is invalid."""


class NotSupportedError(Error):
    """The request is valid, but dnnjit cannot serve it."""


class CompileError(Error):
    """A kernel could not be compiled. Keeps what is needed to repeat the attempt."""

    def __init__(self, message: str, source: str = "", options: Sequence[str] = (), log: str = "") -> None:
        super().__init__(f"{message}\n{log.strip()[:2000]}".rstrip())
        self.source = source
        self.options = tuple(options)
        self.log = log


class DeviceError(Error):
    """A device is missing, or a call to it failed."""

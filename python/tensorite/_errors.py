"""Tensorite's exceptions. Each is also the built-in one that fits."""


class Error(Exception):
    """Any failure of Tensorite, such as the loss of a device."""


class InvalidError(Error, ValueError):
    """The request makes no sense: shapes that do not fit, an index out of range."""


class UnsupportedError(Error, NotImplementedError):
    """The request makes sense, but this build, device or model cannot serve it."""


class MalformedError(Error, ValueError):
    """A file or a message is damaged, or is not what it was taken for."""


class OutOfMemoryError(Error, MemoryError):
    """Memory ran out. The device stays usable."""


class FileError(Error, OSError):
    """A file or a download failed."""

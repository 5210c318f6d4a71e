"""Every refusal is one of these, and leaves the program's state as it was."""


class Error(Exception):
    """The base of Kiln's errors."""


class CaptureError(Error):
    """The model could not be turned into a graph."""


class UnsupportedError(Error):
    """The model uses something that Kiln lacks."""


class InputError(Error):
    """An argument is not what the program takes."""


class FileError(Error):
    """A file is missing, damaged, foreign or cannot be written."""


class BackendError(Error):
    """Another runtime failed."""

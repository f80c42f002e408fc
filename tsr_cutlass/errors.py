"""The library's own exceptions. Bad arguments raise ValueError or TypeError."""

__all__ = ["BuildError", "DeviceError", "EpilogueError", "Error", "OutOfMemoryError"]


class Error(Exception):
    """Base class of the exceptions below."""


class BuildError(Error, RuntimeError):
    """A kernel could not be built: no compiler, no room for the cache, or a C++ error."""


class DeviceError(Error, RuntimeError):
    """There is no supported GPU, or the CUDA driver refused a call."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The GPU has no room for a result or a workspace. The plan stays usable."""


class EpilogueError(Error, TypeError, ValueError):
    """An epilogue or a score cannot be traced, or its operands do not fit it."""

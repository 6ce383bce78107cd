"""The root of the library's exceptions. It is here because offload_core imports this package."""


class OffloadError(RuntimeError):
    """Base of every error that offload_core and accelerators define."""


class AcceleratorError(OffloadError):
    """A backend is unknown, cannot run here, or broke the contract."""

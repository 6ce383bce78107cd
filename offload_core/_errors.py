"""The library's one family of exceptions."""

from accelerators import OffloadError as OffloadError


class ConfigError(OffloadError, ValueError):
    """An argument or setting that cannot be used."""


class StorageError(OffloadError):
    """The swap space or a checkpoint read in place failed. An `OSError`, if any, is the cause."""


class LoadError(OffloadError):
    """A pretrained model cannot be found or read."""


class CheckpointError(OffloadError):
    """A checkpoint cannot be saved, or is damaged, or does not suit what it is loaded into."""


class DistributedError(OffloadError):
    """Another rank has failed, or the ranks have not done the same things where they must."""


class UnsupportedError(OffloadError):
    """Something that a paged tensor cannot do."""

"""What an engine has done, and what it holds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(kw_only=True)
class Stats(Mapping[str, float]):
    """Read a figure as `stats.bytes_read` or `stats["bytes_read"]`. docs/api.md defines each."""

    bytes_read: int = 0
    bytes_written: int = 0
    in_flight: int = 0
    host_bytes: int = 0
    device_bytes: int = 0
    paged_bytes: int = 0
    swap_bytes: int = 0
    stall_seconds: float = 0.0
    prefetch_hits: int = 0
    prefetch_misses: int = 0
    prefetch_discarded: int = 0

    def __getitem__(self, name: str) -> float:
        figure: float = vars(self)[name]
        return figure

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

"""The caches' admission policy: whether an op's operand or result should go into them, or around them.

An op's rule asks about its own tensor. How full the caches are is known only in this package.
"""

from offload_core._paging.block import Block
from offload_core._paging.caches import Caches


class Admission:
    def __init__(self, caches: Caches, own_host_bytes: int) -> None:
        self._caches, self._own_host_bytes = caches, own_host_bytes

    @property
    def spare_bytes(self) -> int:
        """What the cache that ops run in has no use for. Borrowed RAM does not count, since it may be needed."""
        caches = self._caches
        capacity = self._own_host_bytes if caches.device is None else caches.device.capacity
        return max(capacity - max(caches.most_paged_bytes, caches.stats.paged_bytes), 0)

    def has_room(self, nbytes: int) -> bool:
        """Whether a result of this size fits the cache that ops run in, beside all that is paged already."""
        caches = self._caches
        return caches.stats.paged_bytes + nbytes <= (caches.device or caches.host.arena).capacity

    def takes_whole(self, block: Block, *, on_device: bool, may_wait: bool) -> bool:
        """For an op that needs only some rows. Those go around the cache, and so are read again for each op.

        To know which rows, the host must wait for a device, which is always better than a wait for the disk.
        """
        caches = self._caches
        if len(block.pages) == 1:
            return True
        if on_device:
            return not (caches.is_short and (may_wait or caches.host.is_oversubscribed))
        return not caches.is_short and (block.rows_were_read or block.origin is not None)

    def can_stay_on_device(self) -> bool:
        """Whether a tensor may be held there for a whole step, as one must be whose address is out."""
        return not self._caches.is_short

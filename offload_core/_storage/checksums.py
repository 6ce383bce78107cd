"""Checksums of pages in the swap space. They stay in memory, so damage cannot reach them too."""

from array import array

from xxhash import xxh3_64_intdigest


class Checksums:
    """One for each granule of a page, so that part of it can be checked without reading the rest."""

    __slots__ = ("_digests", "granule_bytes")

    def __init__(self, data: memoryview, granule_bytes: int) -> None:
        self.granule_bytes = granule_bytes
        self._digests = self._digest(data)

    def match(self, data: memoryview, offset: int = 0) -> bool:
        """`data` is whole granules of the page, from `offset` on."""
        digests, first = self._digest(data), offset // self.granule_bytes
        return digests == self._digests[first : first + len(digests)]

    def _digest(self, data: memoryview) -> "array[int]":
        step = self.granule_bytes
        return array(
            "Q", [xxh3_64_intdigest(data[start : start + step]) for start in range(0, len(data), step)]
        )

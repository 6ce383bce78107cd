"""Which bytes are in memory: caches, eviction and prefetch. Knows bytes and pages, never ops."""

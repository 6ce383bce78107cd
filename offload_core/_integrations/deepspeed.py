"""Makes `import deepspeed` give `offload_core.deepspeed`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def as_deepspeed(get_engine: Callable[[], Any]) -> Iterator[None]:
    yield

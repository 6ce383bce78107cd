"""What the command tells the program, and every Python process under it, through the environment."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

_VARIABLE = "OFFLOAD_RUN"
_STARTUP = Path(__file__).with_name("startup")


@dataclasses.dataclass(frozen=True)
class Job:
    options: dict[str, Any]  # the arguments of `Engine` that the command line gives
    pid: int = dataclasses.field(default_factory=os.getpid)
    # A subprocess that has said what it paged makes this file, so that the first process does not deny it.
    receipt: str = dataclasses.field(
        default_factory=lambda: os.path.join(tempfile.gettempdir(), f"offload-run-{os.urandom(8).hex()}")
    )

    @classmethod
    def inherited(cls) -> "Job | None":
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        return {**os.environ, "PYTHONPATH": path, _VARIABLE: json.dumps(vars(self))}

"""What `offload run` and the DeepSpeed layer both know of a program that uses DeepSpeed."""

import sys
from typing import Any

#: The release whose interface the layer follows. Libraries choose their code paths by it.
VERSION = "0.20.4"

#: The first config that the program has shown. Later ones, such as a reference model's, do not place anything.
configs: list[Any] = []


def zero3_config() -> Any:
    """The config under which transformers would have the ranks share a model from its birth, if any."""
    integration = sys.modules.get("transformers.integrations.deepspeed")
    return (
        integration.deepspeed_config() if integration and integration.is_deepspeed_zero3_enabled() else None
    )

"""Where scripts import the engine's class from."""

from offload_core.deepspeed._engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]

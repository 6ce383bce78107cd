"""The hooks by which `offload run` follows a program. It is imported as Python starts, and so before torch."""

"""Saves and loads training state. docs/checkpoints.md describes the format, which is permanent."""

"""Tests that any backend must pass: `OFFLOAD_ACCELERATOR=NAME pytest --pyargs accelerators.conformance`."""

"""Reads files and data sets, and makes tokens of them, for `finetune` and `generate`."""

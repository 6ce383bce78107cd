"""Reads pretrained models into paged tensors."""

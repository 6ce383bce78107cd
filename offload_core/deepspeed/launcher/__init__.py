"""DeepSpeed's launcher is not here: torchrun starts the ranks."""

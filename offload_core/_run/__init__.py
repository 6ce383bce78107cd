"""What `offload run` does inside the program's own interpreter. docs/run.md explains it."""

"""Where bytes rest: swap files, and checkpoints that are read in place."""

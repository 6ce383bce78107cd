"""The paged tensor, and the rules by which each kind of op runs on it."""

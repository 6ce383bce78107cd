"""Our AdamW, and what every torch optimizer gets from an engine."""

"""Which runs to do."""

"""Where runs are stored, and the workers that do them."""

"""One training of the paper's network."""

"""Tools that look at an optimizer or a model from outside."""

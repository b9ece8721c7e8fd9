"""`audit`: `experiments` runs an optimizer as a torch or an optax subject, and `report` says what they show."""

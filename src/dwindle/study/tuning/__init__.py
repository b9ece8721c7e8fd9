"""`dwindle.tune`: the rate and decay for a user's own function."""

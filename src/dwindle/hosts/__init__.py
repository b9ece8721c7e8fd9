"""The way into trainers that need more than a change of class. Each file imports only its own host."""

"""Functions that look at a state and change nothing."""

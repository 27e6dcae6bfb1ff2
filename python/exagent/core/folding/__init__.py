"""The parts of `reduce`. They change a `StateBuilder`, and never see a policy."""

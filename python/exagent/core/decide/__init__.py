"""The parts of `transition`. They add events and work to a `Draft`."""

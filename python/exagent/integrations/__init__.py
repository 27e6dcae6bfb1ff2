"""Other systems, each behind an extra of the same name, and plugged into a port."""

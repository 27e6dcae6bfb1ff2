"""How events are stored as bytes."""

"""Sessions: people and agents who take turns on one shared state."""

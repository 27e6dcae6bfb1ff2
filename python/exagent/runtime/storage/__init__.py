"""How the event loop uses a store."""

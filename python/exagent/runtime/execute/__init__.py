"""Carries out the work that the core asks for. Only this calls the user's models and tools."""

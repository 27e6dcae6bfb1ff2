"""Conversations and sessions: records that start runs, and take each one's result once."""

"""Conversations: one agent's history and queue of messages, across runs."""

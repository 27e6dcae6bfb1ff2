"""Plain data that every layer shares: messages, usage, budgets, errors and normalisation."""

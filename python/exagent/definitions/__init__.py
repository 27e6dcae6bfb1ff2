"""What users declare. A definition is inert: it holds no connection and no run."""

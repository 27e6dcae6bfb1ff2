"""Pure questions about a state, which both `reduce` and `transition` ask."""

"""Pure questions about a state, for `reduce`, `transition` and the views to ask."""

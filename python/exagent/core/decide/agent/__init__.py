"""An agent's loop: its model requests, their compaction, and its final answer."""

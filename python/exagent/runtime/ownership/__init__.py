"""Who may commit to a run: its owner, under a lease, and guests."""

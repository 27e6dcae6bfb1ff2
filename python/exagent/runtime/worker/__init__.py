"""The worker: what it takes, in which order, and how it survives a run that kills workers."""

"""What the runtime needs from its machine: clocks, randomness, threads and signals."""

"""What a request must pass before it gets a worker: its caller's key, the limits, memory and CPU."""

"""One connection to a worker: its state, the link that carries tokens, and bulk calls."""

"""`/v1/embeddings`: its inputs, their way to the workers, and the reply."""

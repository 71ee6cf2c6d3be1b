"""What serving embeddings costs."""

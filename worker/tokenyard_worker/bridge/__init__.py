"""vLLM behind gRPC."""

"""The gRPC server that the bridge and the mock share: vLLM's own services and ours, over an `Engine`."""

"""An engine server that simulates a model: vLLM's scheduling, caching and failures, with no weights."""

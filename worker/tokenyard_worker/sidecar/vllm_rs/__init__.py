"""Stock vllm-rs as an engine server. It knows only vLLM's own protocol, so the sidecar does the rest."""

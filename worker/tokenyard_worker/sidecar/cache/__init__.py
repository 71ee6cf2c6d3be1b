"""What the engine's prefix cache holds, from its KV events, for the frontends to route by."""

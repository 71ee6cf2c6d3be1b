"""An engine server that simulates a model."""

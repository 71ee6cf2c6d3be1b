"""The only door of a worker pod: identity, capabilities, health and drain."""

"""The HTTP side: routes, keys, bodies and event streams."""

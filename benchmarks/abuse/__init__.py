"""Abusive clients beside ordinary ones, against a frontend with its default limits."""

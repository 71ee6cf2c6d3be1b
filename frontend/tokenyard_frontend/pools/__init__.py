"""The workers: finding them, choosing one, and moving a request when one is lost."""

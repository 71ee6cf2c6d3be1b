"""The workers of a deployment by role: finding them, choosing one, and waiting for a free slot."""

"""How well requests find their cached prefixes, and what finding them costs."""

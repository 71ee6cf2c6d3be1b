"""All that the bridge knows of vLLM's insides: imports, attributes and patches.

Little of it is public, so a new release of vLLM starts here. The rest of the bridge sees only typed functions
and classes. This file imports nothing, because the engine core loads `scheduler` and `encodings`.
"""

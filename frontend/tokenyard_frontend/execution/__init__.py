"""Disaggregated serving: what the encode and prefill pools do for a request before its worker decodes.

A request first takes its place on a worker of the `workers` pool, as it always does. Only then do its
legs run, on encoders and prefill workers that can be paired with that worker. So blocks never wait for
a worker to have room, and whatever goes wrong in a leg, the worker can do that work itself.
"""

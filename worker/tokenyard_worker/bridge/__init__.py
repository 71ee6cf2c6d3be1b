"""vLLM behind gRPC.

`startup` loads the engine. `engine` takes each job through `sampling` (and `chat`, for the parsers) to
vLLM, and `follower` brings its output back, by way of the `tap`. `app` serves vLLM's own HTTP handlers.
"""

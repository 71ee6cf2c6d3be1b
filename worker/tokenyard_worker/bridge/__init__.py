"""vLLM behind gRPC.

`startup` loads the model, and `engine` serves it. All that touches vLLM itself is in `compat`: there,
`llm` puts the parts together, `generation` and `handlers` carry requests, and each request passes `gate`.
"""

"""Requests and replies as `vllm serve` has them."""

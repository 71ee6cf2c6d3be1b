"""What the serving path costs, beside NVIDIA Dynamo's. docs/benchmarks.md gives the method."""

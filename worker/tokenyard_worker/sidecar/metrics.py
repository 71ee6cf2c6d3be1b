"""The sidecar's own metrics. They have a registry of their own, so that no name collides with vLLM's."""

from prometheus_client import CollectorRegistry, Counter, Gauge

REGISTRY = CollectorRegistry()

PHASE = Gauge("tokenyard_worker_phase", "1 for the worker's phase", ["phase"], registry=REGISTRY)
LINKS = Gauge("tokenyard_worker_links", "Frontends' open Connect calls", registry=REGISTRY)
STEPS = Counter("tokenyard_worker_steps", "Steps sent to frontends", registry=REGISTRY)
PROBES = Counter("tokenyard_worker_probes", "Probe requests to the engine", ["outcome"], registry=REGISTRY)

"""Each module of `tests.support` named here holds the fixtures for one kind of real component."""

from hypothesis import settings

pytest_plugins = [
    "tests.support.engines",
    "tests.support.tls",
    "tests.support.vllm_rs",
    "tests.support.cluster",
    "tests.support.operator",
    "tests.support.operator_node",
    "tests.support.frontends",
    "tests.support.vllm_serve",
    "tests.support.pools",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

"""Engines with scripted tokens, which find their parsers themselves."""

import pytest

from tests.support.frontends import Yard

DETAILS = "--enable-prompt-tokens-details"


@pytest.fixture(scope="package")
def starting_engine(scripts):
    with scripts.launch_bridge(DETAILS, "--async-scheduling") as server:
        yield server


@pytest.fixture(scope="package")
def engine(starting_engine):
    return starting_engine.wait_ready()


@pytest.fixture(scope="package")
def served(engine, tmp_path_factory):
    """One frontend that tokenizes, as `fast`, and one that forwards everything."""
    with Yard(tmp_path_factory.mktemp("served")) as yard:
        yard.sidecar = yard.worker(engine)
        yard.fast = yard.frontend(yard.sidecar)
        yard.forwarding = yard.frontend(yard.sidecar, use_vllm_tokenizer=True).wait_for_workers()
        yard.fast.wait_for_workers()
        yield yard


@pytest.fixture
def doomed(scripts, starting_engine):
    """A slow engine, for the test to kill."""
    with scripts.launch_bridge(DETAILS, "--async-scheduling", slow=True) as server:
        yield server.wait_ready()

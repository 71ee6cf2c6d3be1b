"""When the prefill pool is used, and what happens when it cannot be."""

from tests.support.fleets import add_worker, new_fleet
from tests.support.processes import eventually
from tokenyard_frontend.execution.prefill import is_worthwhile
from tokenyard_frontend.pools.tickets import Requirement, Ticket, next_order
from tokenyard_worker.mock.model import Model


def start(yard, *prefill_flags):
    decode = yard.mock_worker("--step-ms=1", "--role=decode")
    prefill = yard.mock_worker("--step-ms=1", "--role=prefill", *prefill_flags, sidecar={"pool": "prefill"})
    return yard.frontend(decode, prefill).wait_for_workers(), decode, prefill


def outcome(frontend, prompt, **body):
    """What the prefill pool did for a request, whose answer must be right whatever that was."""

    def counts():
        names = ("short", "cached", "transferred", "unavailable", "unsupported", "failed")
        return {name: frontend.metric("tokenyard_prefills_total", outcome=name) for name in names}

    before = counts()
    text = frontend.complete(prompt, max_tokens=8, **body).json()["choices"][0]["text"]
    assert text == Model().expected_text(prompt, 8).rstrip("\ufffd")
    (name,) = eventually(lambda: [name for name, count in counts().items() if count > before[name]])
    return name


def fault(frontend):
    return next(worker.transfer_fault for worker in frontend.report().workers if worker.pool == "prefill")


def test_only_a_long_prompt_that_the_worker_lacks_is_prefilled(yard):
    frontend, decode, prefill = start(yard)
    eventually(lambda: "Following" in decode.output())
    assert [outcome(frontend, prompt) for prompt in ("Hi", "a" * 600)] == ["short", "transferred"]
    eventually(lambda: frontend.metric("tokenyard_known_prefixes"))
    assert outcome(frontend, "a" * 700) == "cached"
    assert outcome(frontend, "a" * 700, cache_salt="other") == "transferred"
    assert outcome(frontend, "b" * 600, prompt_logprobs=0) == "unsupported"
    prefill.engine.kill()
    assert outcome(frontend.wait_for_workers(1), "c" * 600) == "unavailable"


def test_after_failed_transfers_the_worker_does_the_work_and_the_pair_is_parted(yard):
    frontend, _, _ = start(yard, "--transfers=fail")
    assert [outcome(frontend, letter * 600) for letter in "abcd"] == ["failed"] * 3 + ["unavailable"]
    assert "keep failing" in fault(frontend)


def test_engines_that_differ_are_never_paired(yard):
    frontend, _, _ = start(yard, "--block-size=32")
    assert outcome(frontend, "a" * 600) == "unavailable"
    assert "blocks of 32" in fault(frontend)


async def test_a_prefill_worker_that_lacks_the_adapter_is_not_used():
    fleet, able = new_fleet(), {"kv_transfer": "same"}
    add_worker(fleet, pool="prefill", capabilities=able)
    decode = add_worker(
        fleet, capabilities=able, adapters=[{"name": "sql", "id": "sql", "engine_name": "sql"}]
    )
    leases = [await fleet.decode.lease(Ticket(Requirement(each), next_order(0))) for each in decode.serves]
    assert [is_worthwhile(fleet, lease, 1000, lambda _: [], possible=True) for lease in leases] == [
        True,
        False,
    ]

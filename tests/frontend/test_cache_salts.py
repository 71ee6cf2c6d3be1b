"""A caller's salt reaches every pool, so that no cache is shared between keys."""

import json

from tests.support.scripted import ScriptedWorker
from tokenyard_api.stubs.link_pb2 import HttpReply


def test_the_prefill_worker_gets_the_same_salt_as_the_decoding_one_and_each_key_has_its_own(yard, tmp_path):
    (keys := tmp_path / "keys").mkdir()
    for name in "ab":
        (keys / name).write_text(f"key-{name}")
    scripted = {
        "forward": lambda _: [HttpReply(status=200, body=b"{}")],
        "capabilities": {"kv_transfer": "same"},
    }
    workers = [yard.enter_context(ScriptedWorker(pool=pool, **scripted)) for pool in ("workers", "prefill")]
    frontend = yard.frontend(*workers, api_keys=str(keys)).wait_for_workers()
    for number, name in enumerate("aba"):
        text, headers = str(number) * 2000, {"Authorization": f"Bearer key-{name}"}
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1, "vllm_xargs": {"a": 1}}
        for path, body in (("/v1/completions", {"prompt": text}), ("/v1/messages", chat)):
            assert frontend.client.post(path, json=body | {"cache_salt": "x"}, headers=headers).is_success
    salts = [[start.request.kv.cache_salt for start in worker.started] for worker in workers]
    salts += [[json.loads(sent.body)["cache_salt"] for sent in worker.forwarded] for worker in workers]
    of_a, of_b, _ = salts[0]
    assert of_a != of_b
    assert salts == [[of_a, of_b, of_a]] * 4

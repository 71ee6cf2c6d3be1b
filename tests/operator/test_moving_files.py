"""Real vLLM in real pods, while a chat template and an adapter's branch change under it."""

import shutil
from pathlib import Path

import httpx
import pytest
from huggingface_hub import hf_hub_download

from tests.support.adapters import write_adapter
from tests.support.cluster import MODEL
from tests.support.operator_node import answer, claim, in_pod, small
from tests.support.processes import eventually
from tokenyard_api.resource import KIND

pytestmark = [pytest.mark.node, pytest.mark.vllm, pytest.mark.exhaustive]

FIRST, SECOND = "1" * 40, "2" * 40
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def fill_cache(folder):
    """With the model and two commits of an adapter. Returns the file that holds the adapter's branch."""
    model = Path(hf_hub_download(MODEL, "config.json", local_files_only=True)).parents[2]
    shutil.copytree(model, folder / "huggingface/hub" / model.name, ignore=shutil.ignore_patterns("blobs"))
    adapter = folder / "huggingface/hub/models--org--noise"
    for name in ("snapshots", "refs"):
        (adapter / name).mkdir(parents=True)
    for seed, commit in enumerate((FIRST, SECOND)):
        write_adapter(adapter / "snapshots" / commit, seed)
    (adapter / "refs/main").write_text(FIRST)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o777)
    return adapter / "refs/main"


def test_a_later_worker_gets_the_pinned_adapter_and_is_named_for_its_other_template(node, on_node, tmp_path):
    def prompt_lengths():
        body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        with node.network():
            replies = [httpx.post(url, json=body, trust_env=False, timeout=300) for _ in range(6)]
        return {reply.raise_for_status().json()["usage"]["prompt_tokens"] for reply in replies}

    def pinned_in_every_pod():
        return on_node.get(KIND, "chat")["status"]["adapters"] == [
            {"name": "noise", "loaded": 2, "commit": FIRST}
        ]

    branch = fill_cache(tmp_path)
    claim(on_node, "cache", tmp_path)
    on_node.create({"kind": "ConfigMap", "metadata": {"name": "template"}, "data": {"chat.jinja": TEMPLATE}})
    workers = {"env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]} | in_pod(
        volumes=[{"name": "template", "configMap": {"name": "template"}}],
        containers=[{"name": "engine", "volumeMounts": [{"name": "template", "mountPath": "/template"}]}],
    )
    on_node.create(
        small(
            model=MODEL,
            engine={"args": ["--max-model-len 512 --chat-template /template/chat.jinja"]},
            capabilities={"lora": True},
            adapters=[{"name": "noise", "source": "org/noise"}],
            cache={"claim": "cache"},
            workers=workers,
        )
    )
    on_node.wait("chat", "Ready", timeout=800)
    url = node.url("chat", on_node.namespace) + "/v1/chat/completions"
    (stale,), adapted = on_node.pods("chat"), answer(node, on_node, "chat", "noise")
    (short,) = prompt_lengths()

    branch.write_text(SECOND)
    on_node.patch("ConfigMap", "template", {"data": {"chat.jinja": f"Please answer. {TEMPLATE}"}})
    on_node.edit("chat", workers={"replicas": 2})
    assert stale in on_node.wait("chat", "Stalled", "WorkersDiffer", timeout=800)["message"]
    assert len(prompt_lengths()) == 1
    eventually(pinned_in_every_pod, interval=0.5)

    on_node.patch(KIND, "chat", {"metadata": {"annotations": {"tokenyard.dev/refresh": "now"}}})
    on_node.wait("chat", "Ready", timeout=1000)
    (long,) = prompt_lengths()
    assert stale not in on_node.pods("chat") and long > short
    assert pinned_in_every_pod() and answer(node, on_node, "chat", "noise") == adapted

"""Dockerfile.worker, on a stand-in base that holds pip's vLLM."""

import pytest
import yaml

from tests.support.cluster import MODEL, ROOT, SCRIPTS, run

pytestmark = [pytest.mark.node, pytest.mark.vllm, pytest.mark.build, pytest.mark.timeout(3600)]


@pytest.mark.skipif("not config.getoption('--worker-image')", reason="needs 25 GB: make test-worker-image")
def test_the_worker_image_serves_real_vllm(node, stream):
    base = run(SCRIPTS / "vllm-stand-in.sh").stdout.strip()
    image = run(SCRIPTS / "build.sh", "worker", f"--build-arg=BASE={base}").stdout.strip()
    run(SCRIPTS / "push.sh", node.state, image)

    resource = yaml.safe_load((ROOT / "manifests/examples/cpu.yaml").read_text())
    resource["spec"] |= {"engine": {"image": image}, "frontend": {"replicas": 1}}
    # Hides the vLLM that the test cluster mounts.
    resource["spec"]["workers"]["env"] = [{"name": "PYTHONPATH", "value": "/nowhere"}]
    with node.namespace() as namespace:
        node.apply(resource, namespace=namespace)
        node.wait_ready("chat", namespace, timeout="30m")
        assert "Paris" in "".join(stream("chat", MODEL, namespace))
        script = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"
        found = node.kubectl(
            "exec", "-n", namespace, "deployment/chat-workers", "--", "python3", "-c", script
        )
        assert found.startswith("/opt/venv/")

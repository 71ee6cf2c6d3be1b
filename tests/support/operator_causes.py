"""Brings about each cause of trouble on a real node, all at once."""

from contextlib import ExitStack
from typing import NamedTuple

from scripts.cluster.hub import GATED_MODEL
from tests.support.cluster import MODEL
from tests.support.operator import conditions, secret
from tests.support.operator_node import claim, in_pod, mock, other_registry, small
from tests.support.processes import eventually
from tokenyard_api.resource import KIND
from tokenyard_operator.decide.observed import condition, moment
from tokenyard_operator.render.names import OWNER

# The only message that is replayed: there is no GPU to fill.
CUDA_ERROR = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
# Passes every check of the flags, and fails in the engine's core.
CRASHES_LATE = "--worker-cls=no_such_module.Worker"

# The reason that each must give, and words of its message.
EXPECTED = {
    "secret-missing": ("SecretMissing", "/absent, for credentials.huggingFace, does not exist"),
    "secret-malformed": ("SecretMalformed", "/other-key, for credentials.huggingFace, has no entry token"),
    "registry-refused": ("RegistryRefused", "credentials.registries"),
    "image-not-found": ("ImageNotFound", ":absent"),
    "no-gpu": ("NoGpuFree", "Insufficient nvidia.com/gpu"),
    "no-cpu": ("Unschedulable", "Insufficient cpu"),
    "quota": ("QuotaExceeded", "exceeded quota: no-pods"),
    "pod-security": ("PodSecurityRefused", "hostPath"),
    "claim-missing": ("VolumeUnavailable", '"absent" not found'),
    "claim-in-use": ("VolumeUnavailable", "ReadWriteOncePod"),
    "mount-fails": ("VolumeUnavailable", 'configmap "absent" not found'),
    "model-not-found": ("ModelNotFound", "org/absent"),
    "model-gated": ("ModelGated", "credentials.huggingFace"),
    "bad-flag": ("BadEngineFlag", "--max-modle-len"),
    "host-memory": ("HostOutOfMemory", "memory limit"),
    "gpu-memory": ("GpuOutOfMemory", "Tried to allocate 2.00 GiB"),
    "context": ("ContextTooLong", "KV cache"),
    "slow-start": ("StartupTimedOut", "engine.startupTimeout"),
    "crash": ("EngineCrashed", "No module named 'no_such_module'"),
}


class Outcome(NamedTuple):
    conditions: dict
    events: list
    # Seconds from Kubernetes' first record of the trouble to the status. Both are whole seconds.
    delay: float


def resources(node):
    unmountable = in_pod(
        volumes=[{"name": "extra", "configMap": {"name": "absent"}}],
        containers=[{"name": "engine", "volumeMounts": [{"name": "extra", "mountPath": "/extra"}]}],
    )
    return [
        mock("secret-missing", credentials={"huggingFace": {"secret": "absent"}}),
        mock("secret-malformed", credentials={"huggingFace": {"secret": "other-key"}}),
        mock("registry-refused", engine={"image": other_registry(node)}),
        mock("image-not-found", engine={"image": node.image.rpartition(":")[0] + ":absent"}),
        mock("no-gpu", workers={"gpus": 64}),
        mock("no-cpu", workers={"resources": {"requests": {"cpu": 9999}}}),
        mock("quota"),
        # The node's chart mounts vLLM from the host.
        mock("pod-security"),
        mock("claim-missing", model="pvc://absent/model"),
        mock("claim-in-use", cache={"claim": "single"}, workers={"replicas": 2}),
        mock("mount-fails", workers=unmountable),
        small("model-not-found", model="org/absent"),
        small("model-gated", model=GATED_MODEL),
        small("bad-flag", model=MODEL, engine={"args": ["--max-modle-len=64"]}),
        small("host-memory", model=MODEL, workers={"resources": {"limits": {"memory": "100Mi"}}}),
        mock("gpu-memory", engine={"args": [f"--start-failure={CUDA_ERROR}"]}),
        small("context", model=MODEL, engine={"args": [f"--kv-cache-memory-bytes={2**23}"]}),
        mock("slow-start", engine={"args": ["--start-seconds=3600"], "startupTimeout": "3s"}),
        small("crash", model=MODEL, engine={"args": [CRASHES_LATE]}),
    ]


def provoke(node, admin, folder):
    """Each resource is deleted once it has stalled, so that it stops using the machine."""
    with ExitStack() as cleanup:
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        plain, full, strict = namespaces = [
            admin.new_namespace(labels=labels) for labels in (None, None, restricted)
        ]
        for kube in namespaces:
            cleanup.callback(kube.delete_namespace)
        plain.create(secret("other-key", {"password": "x"}))
        folder.chmod(0o777)
        claim(plain, "single", folder, "ReadWriteOncePod")
        full.create({"kind": "ResourceQuota", "metadata": {"name": "no-pods"}, "spec": {"hard": {"pods": 0}}})
        eventually(lambda: full.get("ResourceQuota", "no-pods")["status"].get("used"), interval=0.25)
        for body in resources(node):
            {"quota": full, "pod-security": strict}.get(body["metadata"]["name"], plain).create(body)

        outcomes = {}

        def collect():
            waiting = {}
            for kube, body in [(each, item) for each in namespaces for item in each.list(KIND)]:
                name, found = body["metadata"]["name"], conditions(body)
                stalled = found.get("Stalled", {})
                if (stalled.get("status"), stalled.get("reason")) == ("True", EXPECTED[name][0]):
                    outcomes[name] = _outcome(kube, body)
                    kube.delete(KIND, name)
                else:
                    waiting[name] = found.get("Ready")
            assert not waiting, waiting
            return outcomes

        return eventually(collect, timeout=800, interval=1)


def _outcome(kube, body):
    name, found = body["metadata"]["name"], conditions(body)
    known = min(_records(kube, name), default=body["metadata"]["creationTimestamp"])
    return Outcome(found, kube.events(name), moment(found["Stalled"]["lastTransitionTime"]) - moment(known))


def _records(kube, name):
    # On a busy node, any pod's first mount can fail and then succeed.
    failed = "FailedMount" if EXPECTED[name][0] == "VolumeUnavailable" else "Failed"
    for deployment in kube.list("Deployment", labelSelector=f"{OWNER}={name}"):
        if failure := condition(deployment, "ReplicaFailure"):
            yield failure["lastTransitionTime"]
    for pod in kube.pods(name).values():
        if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
            yield scheduled["lastTransitionTime"]
        for container in pod["status"].get("containerStatuses", []):
            states = (container["state"], container["lastState"])
            yield from (state["terminated"]["finishedAt"] for state in states if "terminated" in state)
        for event in kube.list("Event", fieldSelector=f"involvedObject.uid={pod['metadata']['uid']}"):
            if event["reason"] == failed or event["message"].startswith("Liveness probe"):
                yield event["firstTimestamp"]

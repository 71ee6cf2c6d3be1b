"""Debian's Prometheus on the node, configured as the Prometheus operator would from the chart's objects."""

import json
import math
import re
from contextlib import contextmanager

import httpx
import yaml

from tests.support.cluster import run
from tests.support.operator import CHART
from tests.support.processes import Process, eventually, free_port

_EVERYTHING = "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true"


def monitoring_objects(path):
    flags = (
        f"--set={_EVERYTHING},monitoring.namespaces={{metrics}}",
        "--set=images.light=light:1",
        "--show-only=templates/monitoring.yaml",
    )
    text = run("helm", "template", "tokenyard", CHART, "-n", "tokenyard", *flags, env={"PATH": path}).stdout
    return list(yaml.safe_load_all(text))


def dashboard_queries(objects, namespace, deployment):
    (dashboard,) = (json.loads(o["data"]["tokenyard.json"]) for o in objects if o["kind"] == "ConfigMap")
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        text = target["expr"].replace("$namespace", namespace).replace("$deployment", deployment)
        yield text.replace("$__rate_interval", "1m")


def await_data(query, text):
    def numbers():
        return [value for value in query(text) if not math.isnan(value)]

    return eventually(numbers, timeout=120, interval=1, tolerate=(httpx.HTTPError,))


def _scrape_config(monitor, pods):
    """Debian's build has no discovery for Kubernetes, so this lists the pods that it would find."""
    (endpoint,), targets = monitor["spec"]["podMetricsEndpoints"], []
    for pod in pods:
        meta, containers = pod["metadata"], pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
        ports = [
            p["containerPort"]
            for c in containers
            for p in c.get("ports", [])
            if p["name"] == endpoint["port"]
        ]
        labels = meta.get("labels", {})
        if monitor["spec"]["selector"]["matchLabels"].items() <= labels.items():
            found = {"__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", k): v for k, v in labels.items()}
            found |= {"namespace": meta["namespace"], "pod": meta["name"]}
            targets.append({"targets": [f"{pod['status']['podIP']}:{p}" for p in ports], "labels": found})
    rules = endpoint.get("relabelings", [])
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "static_configs": targets,
        "relabel_configs": [
            {"source_labels": r["sourceLabels"], "target_label": r["targetLabel"]} for r in rules
        ],
    }


@contextmanager
def prometheus(node, objects, folder):
    """A function that gives the values of a query."""
    pods = node.get("pods", "--all-namespaces", "--field-selector=status.phase=Running")["items"]
    jobs = [_scrape_config(each, pods) for each in objects if each["kind"] == "PodMonitor"]
    config = {"global": {"scrape_interval": "2s"}, "scrape_configs": jobs}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = (f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data")
    command = [node.state / "enter", "prometheus", *flags, f"--web.listen-address={address}"]

    def query(expression):
        server.check_running()
        with node.network():
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
        return [float(series["value"][1]) for series in reply.raise_for_status().json()["data"]["result"]]

    with Process(command, folder / "prometheus.log") as server:
        yield query

"""Debian's Prometheus on the node, configured as the Prometheus operator would from the chart's objects."""

import re
from contextlib import contextmanager

import httpx
import yaml

from tests.support.cluster import run
from tests.support.operator import CHART
from tests.support.processes import Process, free_port

_EVERYTHING = "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true"


def monitoring_objects(path):
    flags = (
        f"--set={_EVERYTHING},monitoring.namespaces={{metrics}}",
        "--show-only=templates/monitoring.yaml",
    )
    text = run("helm", "template", "tokenyard", CHART, "-n", "tokenyard", *flags, env={"PATH": path}).stdout
    return list(yaml.safe_load_all(text))


def _scrape_config(monitor, kubeconfig):
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = monitor["spec"]["selector"]["matchLabels"]
    kept = {"label_" + re.sub(r"\W", "_", name): value for name, value in labels.items()}
    kept["container_port_name"] = endpoint["port"]
    rules = [
        {"action": "keep", "source_labels": [f"__meta_kubernetes_pod_{name}"], "regex": value}
        for name, value in kept.items()
    ]
    copied = {"__meta_kubernetes_namespace": "namespace", "__meta_kubernetes_pod_name": "pod"}
    copied |= {rule["sourceLabels"][0]: rule["targetLabel"] for rule in endpoint.get("relabelings", [])}
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": str(kubeconfig)}],
        "relabel_configs": rules + [{"source_labels": [s], "target_label": t} for s, t in copied.items()],
    }


@contextmanager
def prometheus(node, objects, folder):
    """A function that gives the values of a query."""
    jobs = [_scrape_config(each, node.kubeconfig) for each in objects if each["kind"] == "PodMonitor"]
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

"""Moves the rendered pods onto this machine: the same commands, with addresses and folders of their own."""

import base64
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tokenyard_api.options import (
    ENGINE_HTTP_PORT,
    ENGINE_PORT,
    BridgeOptions,
    FrontendOptions,
    MockOptions,
    Options,
    SidecarOptions,
)
from tokenyard_api.resource import InferenceDeployment
from tokenyard_api.resource.spec import Pool
from tokenyard_cli import rendering
from tokenyard_cli.documents import Document
from tokenyard_cli.errors import Failure
from tokenyard_cli.up import machine
from tokenyard_cli.up.environment import Sources, expand
from tokenyard_cli.up.machine import LOOPBACK
from tokenyard_cli.up.supervisor import Container
from tokenyard_operator.link import link_secret
from tokenyard_operator.render import adapters
from tokenyard_operator.render.caches import CACHE, POD_CACHE
from tokenyard_operator.render.engine import KV_EVENTS_FLAG, KV_EVENTS_SOCKET
from tokenyard_operator.render.names import FRONTEND, ROLE, Json
from tokenyard_operator.render.transfers import DATA_PORTS, SIDE_CHANNELS
from tokenyard_operator.render.worker import ENGINE, SIDECAR
from tokenyard_operator.settings import Settings

# These rights of a template mean nothing here, so they are not refused.
_SETTINGS = Settings.model_validate(
    {"allow": {"hostPaths": True, "hostNamespaces": True, "privileged": True}}
)
_PORTS_OF_A_WORKER = 4 + len(SIDE_CHANNELS)


class Layout:
    """One frontend, and a sidecar and an engine for each replica of each pool."""

    def __init__(
        self,
        document: Document,
        resource: InferenceDeployment,
        others: Sequence[Document],
        folder: Path,
        port: int,
    ) -> None:
        self._spec, self._folder = resource.spec, folder
        self._sources = Sources(
            others,
            {
                "metadata.name": resource.metadata.name,
                "metadata.namespace": resource.metadata.namespace,
                "status.podIP": LOOPBACK,
            },
        )
        self.workers = sum(pool.replicas for pool in self._spec.pools.values())
        if not self._spec.workers.replicas:
            raise Failure(f"{document.locate(('spec', 'workers', 'replicas'))}: there is no worker to run")
        self._ports = iter(machine.free_ports(1 + _PORTS_OF_A_WORKER * self.workers, besides=port))
        self._gpus = iter(machine.gpus())
        identity = {
            name: base64.b64decode(pem).decode() for name, pem in link_secret(resource)["data"].items()
        }
        self._link_tls = self._mount("link", identity)
        listed = self._mount("adapters", {adapters.ENTRY: adapters.adapter_list(self._spec, commits={})})
        self._adapters = adapters.adapter_file(self._spec) and f"{listed}/{adapters.ENTRY}"

        pods = _containers_by_role(rendering.objects(document, resource, _SETTINGS))
        self._links: list[str] = []
        workers = [
            self._worker(f"{name}-{index}", pool, pods[name])
            for name, pool in self._spec.pools.items()
            for index in range(pool.replicas)
        ]
        status_port = next(self._ports)
        self.status_url = f"http://{LOOPBACK}:{status_port}/status"
        frontend = self._frontend(pods[FRONTEND][FRONTEND], port, status_port)
        # In the order in which they stop.
        self.stages = [[frontend], *map(list, zip(*workers, strict=True))]

    def _mount(self, name: str, files: Mapping[str, str]) -> str:
        (self._folder / name).mkdir()
        for file, text in files.items():
            (self._folder / name / file).write_text(text, encoding="utf-8")
        return str(self._folder / name)

    def _resolve(self, container: Json) -> tuple[list[str], dict[str, str]]:
        """The user's own home and caches stay, in place of the pod's."""
        variables = self._sources.variables(container)
        words = [expand(word, variables) for word in (*container["command"], *container.get("args", []))]
        kept = {
            k: v
            for k, v in variables.items()
            if k not in ("HOME", "USER") and not v.startswith((CACHE, POD_CACHE))
        }
        # Nothing in the current folder may shadow a package, and sockets need a short path.
        return words, os.environ | {"PYTHONSAFEPATH": "1", "TMPDIR": str(self._folder.parent)} | kept

    def _frontend(self, container: Json, port: int, status_port: int) -> Container:
        words, environment = self._resolve(container)
        keys = self._spec.credentials.api_keys
        options = replace(
            FrontendOptions.parse(words[3:]),
            workers=tuple(self._links),
            host=LOOPBACK,
            port=port,
            notice=None,
            status_port=status_port,
            link_tls=self._link_tls,
            adapters=self._adapters,
            api_keys=self._mount("keys", self._sources.entries("Secret", {"name": keys.secret}))
            if keys
            else None,
        )
        return Container(FRONTEND, _command(options), environment, f"http://{LOOPBACK}:{status_port}/live")

    def _worker(self, name: str, pool: Pool, pod: Mapping[str, Json]) -> tuple[Container, Container]:
        link_port, status_port, grpc_port, http_port, *side_ports = islice(self._ports, _PORTS_OF_A_WORKER)
        self._links.append(f"{LOOPBACK}:{link_port}")
        status, last_words = f"http://{LOOPBACK}:{status_port}", self._folder / f"{name}.termination-log"
        moved = {
            f"--grpc-port={ENGINE_PORT}": f"--grpc-port={grpc_port}",
            f"--port={ENGINE_HTTP_PORT}": f"--port={http_port}",
            KV_EVENTS_FLAG: KV_EVENTS_FLAG.replace(KV_EVENTS_SOCKET, f"ipc://{self._folder / name}.kv"),
        }

        words, environment = self._resolve(pod[ENGINE])
        if pool.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(islice(self._gpus, pool.gpus))
        if environment.pop(DATA_PORTS, None):
            environment |= {f"{c}_PORT": str(p) for c, p in zip(SIDE_CHANNELS, side_ports, strict=True)}
            environment.setdefault("UCX_NET_DEVICES", "lo")
        if self._spec.engine.server == "vllm-rs":
            address = f"{LOOPBACK}:{grpc_port}"
            command = [sys.executable, *(moved.get(word, word) for word in words[1:])]
        else:
            # The engine asks for no credentials, so other users of the machine must not reach it.
            address = f"unix:{self._folder / name}"
            kind = MockOptions if self._spec.engine.server == "mock" else BridgeOptions
            own, flags = kind.parse_with_engine_args(words[3:])
            command = [*_command(replace(own, listen=address, termination_log=str(last_words))), "--", *flags]
        engine = Container(
            f"{name}-{ENGINE}", command, environment, f"{status}/engine/live", f"{status}/drain", last_words
        )

        words, environment = self._resolve(pod[SIDECAR])
        rendered = SidecarOptions.parse(words[3:])
        options = replace(
            rendered,
            name=name,
            engine=address,
            host=LOOPBACK,
            link_port=link_port,
            pipe_port=0,
            status_port=status_port,
            link_tls=self._link_tls,
            adapters=self._adapters,
            engine_arg=tuple(moved.get(word, word) for word in rendered.engine_arg),
        )
        return Container(f"{name}-{SIDECAR}", _command(options), environment, f"{status}/live"), engine


def _containers_by_role(objects: Sequence[Json]) -> dict[str, dict[str, Json]]:
    pods = [item["spec"]["template"] for item in objects if item["kind"] == "Deployment"]
    return {
        pod["metadata"]["labels"][ROLE]: {
            container["name"]: container
            for container in (*pod["spec"].get("initContainers", []), *pod["spec"]["containers"])
        }
        for pod in pods
    }


def _command(options: Options) -> list[str]:
    return [sys.executable, *options.command()[1:]]

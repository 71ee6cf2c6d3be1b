"""Starts the operator.

kopf does the watching, and only feeds the store: its own timers and change handlers would add finalizers
and annotations to what they match. If one of its watches dies, the process exits and is restarted.
"""

import argparse
import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import kopf
from kubernetes.aio import client, config

from tokenyard_api import logs
from tokenyard_api.resource import KIND
from tokenyard_operator import metrics
from tokenyard_operator.cluster.api import KINDS, Api, ApiFailure
from tokenyard_operator.cluster.polling import Poller
from tokenyard_operator.cluster.store import OWNED_KINDS, Store
from tokenyard_operator.reconcile import Operator
from tokenyard_operator.render.names import OWNER
from tokenyard_operator.settings import Settings

log = logging.getLogger(__name__)

_SWEEP_EVERY = 600
# For the watches of all kinds to have listed again, and the API server to be back.
_SWEEP_DELAY = 5
_API_CONNECTIONS = 16
_EXIT_SECONDS = 10


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning needs rights over the whole cluster.
    settings.scanning.disabled = True
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    settings.watching.reconnect_backoff = 1
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = (1, 1, 2, 2, 4, 4)
    for kind in OWNED_KINDS:
        settings.watching.label_selectors[KINDS[kind][1]] = OWNER
    return settings


async def exit_soon(**_: Any) -> None:
    """Once kopf has given up, it may wait for ever for a watch that is logging in again."""
    asyncio.get_running_loop().call_later(_EXIT_SECONDS, os._exit, 1)


def watch(store: Store, relisted: asyncio.Event) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    async def remember(*, event: Any, param: Any = None, **_: Any) -> None:
        if event["type"] is None:
            relisted.set()
        (store.remove if event["type"] == "DELETED" else store.put)(param, event["object"])

    for kind in (KIND, *OWNED_KINDS):
        kopf.on.event(*KINDS[kind], id=kind, param=kind, registry=registry)(remember)
    kopf.on.cleanup(registry=registry)(exit_soon)
    kopf.on.login(registry=registry)(kopf.login_via_client)
    return registry


async def sweep(operator: Operator, relisted: asyncio.Event) -> None:
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(relisted.wait(), _SWEEP_EVERY)
        await asyncio.sleep(_SWEEP_DELAY)
        relisted.clear()
        try:
            await operator.store.synchronize(operator.api, operator.settings.namespaces, fill=False)
        except ApiFailure as failure:
            log.warning("will list again: %s", failure)
            relisted.set()


async def main(settings: Settings, host: str, status_port: int, metrics_port: int) -> None:
    configuration = client.Configuration()
    try:
        config.load_incluster_config(configuration)
    except config.ConfigException:
        await config.load_kube_config(client_configuration=configuration)
    configuration.connection_pool_maxsize = _API_CONNECTIONS
    configuration.client_session_kwargs = {"trust_env": False}
    frontends = aiohttp.TCPConnector(limit=256, force_close=True)
    async with (
        client.ApiClient(configuration) as connection,
        aiohttp.ClientSession(connector=frontends) as http,
    ):
        api, relisted = Api(connection), asyncio.Event()
        operator = Operator(api, Poller(api, http, settings), settings)
        await operator.start()
        metrics.serve(host, metrics_port, operator.store.resources)
        async with asyncio.TaskGroup() as tasks:
            sweeper = tasks.create_task(sweep(operator, relisted))
            await kopf.operator(
                registry=watch(operator.store, relisted),
                settings=kopf_settings(),
                standalone=True,
                clusterwide=not settings.namespaces,
                namespaces=settings.namespaces,
                liveness_endpoint=f"http://{f'[{host}]' if ':' in host else host}:{status_port}/live",
            )
            sweeper.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python3 -m tokenyard_operator", description="Runs InferenceDeployments."
    )
    parser.add_argument("--settings", type=Path, help="a JSON file, as the chart writes it")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--status-port", type=int, default=8080, help="/live")
    parser.add_argument("--metrics-port", type=int, default=8081, help="/metrics")
    arguments = parser.parse_args()
    logs.configure("operator")
    # It would log every event, and every probe.
    for name in ("kopf", "aiohttp.access"):
        logging.getLogger(name).setLevel(logging.WARNING)
    text = arguments.settings.read_bytes() if arguments.settings else b"{}"
    ports = arguments.status_port, arguments.metrics_port
    asyncio.run(main(Settings.model_validate_json(text), arguments.host, *ports))

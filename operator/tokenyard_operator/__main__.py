"""Starts the operator."""

import argparse
import asyncio
import gc
import logging
from contextlib import suppress
from pathlib import Path

import aiohttp
import kopf
import uvloop
from kubernetes.aio import client, config

from tokenyard_api import logs
from tokenyard_operator import metrics
from tokenyard_operator.cluster.api import Api, ApiFailure
from tokenyard_operator.cluster.polling import Poller
from tokenyard_operator.cluster.watches import kopf_settings, watch
from tokenyard_operator.reconcile import CONCURRENT_PASSES, Operator
from tokenyard_operator.settings import Settings

log = logging.getLogger(__name__)

_SWEEP_EVERY = 600
# For the watches of all kinds to have listed again, and the API server to be back.
_SWEEP_DELAY = 5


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
    configuration.connection_pool_maxsize = CONCURRENT_PASSES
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
    # What was imported is never garbage, and looking through it costs as much as the passes do.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(main(Settings.model_validate_json(text), arguments.host, *ports))

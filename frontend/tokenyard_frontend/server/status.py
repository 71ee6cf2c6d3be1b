"""The status port, for the kubelet, the operator and Prometheus."""

import asyncio

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tokenyard_api import reports, states
from tokenyard_api.options import FrontendOptions
from tokenyard_api.stubs.link_pb2 import WorkerState
from tokenyard_frontend import metrics
from tokenyard_frontend.pools.fleet import Fleet
from tokenyard_frontend.pools.pairs import transfer_fault
from tokenyard_frontend.server.api import Api
from tokenyard_frontend.workers.worker import Worker


class Status:
    def __init__(self, options: FrontendOptions, fleet: Fleet, api: Api) -> None:
        self._options, self._fleet, self._api = options, fleet, api

    async def handle(self, request: web.BaseRequest) -> web.Response:
        match request.path:
            case "/live":
                return web.Response()
            case "/ready":
                # Also without a ready worker: clients should get the reason, not a refused connection.
                return web.Response(status=200 if self._fleet.settled and not self._api.draining else 503)
            case "/status":
                return web.Response(body=msgspec.json.encode(self._report()), content_type="application/json")
            case "/metrics":
                return web.Response(body=await self._metrics(), headers={"Content-Type": CONTENT_TYPE_LATEST})
        return web.Response(status=404)

    async def _metrics(self) -> bytes:
        fleet = self._fleet
        metrics.RUNNING.set(fleet.running())
        metrics.QUEUED.set(fleet.seats.taken)
        metrics.KNOWN_PREFIXES.set(len(fleet.decode.prefixes))
        metrics.READY_WORKERS.set(len(fleet.decode.ready))
        # With thousands of keys, this takes long enough to hold up the streams.
        return await asyncio.to_thread(generate_latest)

    def _report(self) -> reports.FrontendReport:
        served = self._fleet.catalogue.find(None)
        return reports.FrontendReport(
            workers=[
                self._worker_report(worker) for worker in self._fleet.workers.values() if worker.state.name
            ],
            fingerprint=served.model.fingerprint if served else "",
            running=self._fleet.running(),
            queued=self._fleet.seats.taken,
            legs={
                name: self._fleet.running(name) + self._fleet.pools[name].queued
                for name in ("prefill", "encode")
            },
            idle_seconds=self._fleet.idle_seconds(),
            pool_idle_seconds={name: self._fleet.pool_idle_seconds(name) for name in ("prefill", "encode")},
            asked=self._fleet.asked,
        )

    def _worker_report(self, worker: Worker) -> reports.WorkerReport:
        report = states.report(worker.state)
        if worker.state.phase == WorkerState.READY and not worker.ready:
            report.phase, report.detail = "Starting", worker.problem or "connecting"
        if report.capabilities and worker.model:
            report.served_names = worker.model.names
            report.max_model_len = worker.model.max_length
            why = worker.model.engine_tokenizes
            report.capabilities.tokenizer = "engine" if why else "frontend"
            report.tokenizer_fallback = "" if self._options.use_vllm_tokenizer else why
        if worker.ready and worker.state.pool != "workers":
            report.transfer_fault = transfer_fault(worker, self._fleet.decode.ready)
        return report

"""The operator dies, is upgraded, or loses the API server."""

import asyncio
import copy
import shutil
import signal
from contextlib import asynccontextmanager, suppress

import aiohttp
import httpx
import pytest
import yaml
from kubernetes.aio import config
from prometheus_client import REGISTRY

from tests.support.cables import Cable
from tests.support.operator import Kube, Operator, pull_secret, resource
from tests.support.processes import eventually
from tokenyard_api.resource import KIND
from tokenyard_operator.cluster.api import Api
from tokenyard_operator.cluster.polling import Poller
from tokenyard_operator.cluster.store import OWNED_KINDS, Key
from tokenyard_operator.manager import Manager
from tokenyard_operator.render.names import OWNER
from tokenyard_operator.settings import Settings

pytestmark = pytest.mark.control_plane


def versions(kube):
    """Of all that the operator writes, except disruption budgets, whose controller is slow to settle."""
    kinds = {*OWNED_KINDS, "Secret"} - {"PodDisruptionBudget"}
    objects = [body for kind in sorted(kinds) for body in kube.list(kind, labelSelector=OWNER)]
    return [body["metadata"].get("generation") or body["metadata"]["resourceVersion"] for body in objects]


def pods_ever_made(kube):
    return len(kube.list("Event", fieldSelector="reason=SuccessfulCreate"))


def wait_for_a_full_round(kube):
    """By the time that a new resource is ready, the older ones have had their turn."""
    kube.create(resource("barrier"))
    kube.wait("barrier", "Ready")
    kube.delete(KIND, "barrier")


class DiesAfterOneWrite(Api):
    def __init__(self, client):
        super().__init__(client)
        self.seen, self.dead = set(), asyncio.Event()

    async def _call(self, method, path, *arguments):
        reply = await super()._call(method, path, *arguments)
        for body in reply.get("items", [reply]):
            version = body["metadata"].get("resourceVersion")
            changed = method != "GET" and version not in self.seen and body["kind"] != "Event"
            self.seen.add(version)
            if changed or method == "DELETE":
                self.dead.set()
                await asyncio.Future()
        return reply


class NotesWrites(Api):
    def __init__(self, client):
        super().__init__(client)
        self.writes = []

    async def _call(self, method, path, *arguments):
        self.writes += [] if method == "GET" else [path]
        return await super()._call(method, path, *arguments)


@asynccontextmanager
async def in_this_process(operator, namespace, api_class):
    """An operator with the stopped one's settings and rights, and no watches."""
    settings = Settings.model_validate_json((operator.folder / "settings.json").read_text())
    settings = settings.model_copy(update={"namespaces": [namespace]})
    client = await config.new_client_from_config(str(operator.folder / "kubeconfig"))
    async with client, aiohttp.ClientSession() as http:
        api, others = api_class(client), asyncio.all_tasks()
        running = Manager(api, Poller(api, http, settings), settings)
        await running.fill()
        leading = asyncio.create_task(running.lead())
        try:
            yield running
        finally:
            leading.cancel()
            for task in asyncio.all_tasks() - others:
                task.cancel()


async def one_life(operator, namespace, seconds):
    """Whether it changed anything."""
    async with in_this_process(operator, namespace, DiesAfterOneWrite) as running:
        with suppress(TimeoutError):
            await asyncio.wait_for(running.api.dead.wait(), seconds)
    return running.api.dead.is_set()


async def test_a_pass_over_an_unchanged_deployment_sends_no_write(kube, operator):
    """A write that changes nothing leaves no trace in the objects, so the requests are counted."""

    async def finish_pass(number):
        await asyncio.to_thread(eventually, lambda: passes() >= number)

    def passes():
        return REGISTRY.get_sample_value("tokenyard_operator_reconcile_seconds_count")

    kube.create(resource())
    kube.wait("chat", "Ready")
    with operator.stopped():
        first = passes() + 1
        async with in_this_process(operator, kube.namespace, NotesWrites) as running:
            # A new operator applies each object once, to learn what the API server makes of it.
            await finish_pass(first)
            assert running.api.writes and not [p for p in running.api.writes if p.endswith("/status")]
            running.api.writes.clear()
            running.wake(Key(kube.namespace, "chat"))
            await finish_pass(first + 1)
            assert running.api.writes == []


def test_dying_after_every_write_changes_no_outcome(kube, operator):
    def run_until(kind):
        patience = 0.5
        while kube.conditions("chat").get(kind, {}).get("status") != "True":
            if not asyncio.run(one_life(operator, kube.namespace, patience)):
                patience *= 1.5

    with operator.stopped():
        kube.create(resource(workers={"rollout": "Replace"}))
        run_until("Ready")
        link, frontends = kube.get("Secret", "chat-link"), kube.pods("chat", "frontend").keys()
        kube.edit("chat", workers={"podTemplate": {"metadata": {"annotations": {"pretend": "crash"}}}})
        run_until("Stalled")
        eventually(lambda: pods_ever_made(kube) == 5, interval=0.25)
        kube.edit("chat", workers={"podTemplate": None})
        run_until("Ready")
    assert (kube.get("Secret", "chat-link"), kube.pods("chat", "frontend").keys()) == (link, frontends)
    assert [len(kube.list(kind)) for kind in ("Deployment", "Service", "Pod")] == [2, 2, 3]
    # Two frontends, the first worker, the one that crashed, and the one that came back.
    assert eventually(lambda: pods_ever_made(kube) >= 5) and pods_ever_made(kube) == 5


def test_an_upgrade_restarts_nothing_until_a_user_asks(kube, operator):
    for name in ("a", "b"):
        kube.create(pull_secret(name, {"registry.example.com": {"username": "me", "password": "x"}}))
    kube.create(resource(credentials={"registries": ["a", "b"]}))
    kube.wait("chat", "Ready")
    kube.edit("chat", credentials={"registries": ["b", "a"]})
    kube.patch(KIND, "chat", {"metadata": {"annotations": {"team": "search"}}})
    kube.wait("chat", "Ready")
    before, ready = versions(kube), kube.conditions("chat")["Ready"]
    assert pods_ever_made(kube) <= 3

    try:
        with operator.stopped():
            operator.install(images={"light": "light:next", "worker": "worker:next"})
        wait_for_a_full_round(kube)
        eventually(lambda: versions(kube) == before, timeout=120, interval=0.5)
        assert "worker:1" in kube.wait("chat", "UpToDate", "OldImages", "False")["message"]
        assert kube.conditions("chat")["Ready"] == ready

        kube.patch(KIND, "chat", {"metadata": {"annotations": {"tokenyard.dev/refresh": "now"}}})
        eventually(
            lambda: (
                [p["spec"]["containers"][0]["image"] for p in kube.pods("chat").values()] == ["worker:next"]
            )
        )
    finally:
        with operator.stopped():
            operator.install()


def test_it_converges_after_the_api_server_restarts(control_plane, kube, operator):
    kube.create(resource())
    kube.wait("chat", "Ready")
    pods = kube.pods("chat").keys()
    kube.create(resource("midway"))
    control_plane.restart_api_server()
    eventually(lambda: kube.edit("chat", workers={"replicas": 2}), interval=0.5)

    def converged():
        operator.restart_if_exited()
        return all(
            kube.conditions(name).get("Ready", {}).get("status") == "True" for name in ("chat", "midway")
        )

    eventually(converged, timeout=300, interval=0.5)
    assert pods < kube.pods("chat").keys() and len(kube.list("Pod")) == 7


async def test_an_edit_is_seen_after_the_watches_have_gone_silent(kube, operator):
    path = operator.folder / "kubeconfig"
    direct = path.read_text()
    through = yaml.safe_load(direct)
    cluster = through["clusters"][0]["cluster"]
    cable = Cable(int(cluster["server"].rpartition(":")[2]))
    # The certificate does not name the cable's address.
    through["clusters"][0]["cluster"] = {
        "server": f"https://{cable.address}",
        "insecure-skip-tls-verify": True,
    }

    def restart(kubeconfig):
        with operator.stopped():
            path.write_text(kubeconfig)

    def converged():
        operator.restart_if_exited()
        return kube.conditions("chat").get("Ready", {}).get("status") == "True"

    try:
        async with cable:
            await asyncio.to_thread(restart, yaml.safe_dump(through))
            kube.create(resource())
            await asyncio.to_thread(kube.wait, "chat", "Ready")
            cable.go_silent()
            kube.edit("chat", workers={"replicas": 2})
            await asyncio.to_thread(eventually, converged, timeout=400, interval=1)
    finally:
        restart(direct)
    assert len(kube.pods("chat")) == 2


def test_one_replica_leads_and_another_takes_over_when_it_freezes_or_stops(kube, operator):
    def leads(replica):
        text = httpx.get(f"http://127.0.0.1:{replica.metrics_port}/metrics", trust_env=False).text
        return "tokenyard_operator_leader 1.0" in text

    other = copy.copy(operator)
    other.start("--identity=other")
    with other.process:
        kube.create(resource())
        kube.wait("chat", "Ready")
        assert leads(operator) and not leads(other)

        operator.process.signal_all(signal.SIGSTOP)
        try:
            kube.edit("chat", workers={"replicas": 2})
            kube.wait("chat", "Ready")
        finally:
            operator.process.signal_all(signal.SIGCONT)
        eventually(lambda: leads(other) and not leads(operator), interval=0.25)

        other.process.signal_all(signal.SIGTERM)
        assert other.process.popen.wait(60) == 0
        assert (
            Kube(kube.http, "tokenyard").get("Lease", "tokenyard-operator")["spec"].get("holderIdentity")
            != "other"
        )
    kube.edit("chat", workers={"replicas": 3})
    kube.wait("chat", "Ready")


async def test_it_waits_for_an_api_server_that_is_down_when_it_starts(kube, operator, tmp_path):
    through = yaml.safe_load((operator.folder / "kubeconfig").read_text())
    cable = Cable(int(through["clusters"][0]["cluster"]["server"].rpartition(":")[2]))
    through["clusters"][0]["cluster"] = {
        "server": f"https://{cable.address}",
        "insecure-skip-tls-verify": True,
    }
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(through))
    shutil.copy(operator.folder / "settings.json", tmp_path)
    late = Operator(operator.cluster, tmp_path, operator.release, {})
    with operator.stopped():
        kube.create(resource())
        starting = asyncio.create_task(asyncio.to_thread(late.start))
        await asyncio.to_thread(
            eventually, lambda: late.process and "will list again" in late.process.output()
        )
        with late.process:
            async with cable:
                await starting
                await asyncio.to_thread(kube.wait, "chat", "Ready")

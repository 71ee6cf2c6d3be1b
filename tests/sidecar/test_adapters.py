"""When adapters are loaded, seen by an engine that loads one only when the test lets it."""

import asyncio
import json

from tokenyard_api.stubs import control_pb2
from tokenyard_api.stubs.link_pb2 import WorkerState


async def test_an_engine_gets_traffic_only_after_its_adapters_also_when_it_has_restarted(
    engine, start_sidecar, tmp_path
):
    (listed := tmp_path / "adapters.json").write_text(
        json.dumps([{"name": "a", "source": "o/a", "revision": "v2"}])
    )
    sidecar, names = await start_sidecar(adapters=str(listed)), set()
    for instance in ("first", "second"):
        engine.activity.instance = instance
        request, loaded = await asyncio.wait_for(engine.loads.get(), 60)
        assert request.source_path == "o/a@v2"
        await sidecar.until(WorkerState.STARTING, instance=instance, detail="loading the adapters")
        loaded.set_result(control_pb2.LoadLoraResponse())
        (adapter,) = (await sidecar.until(WorkerState.READY, instance=instance)).adapters
        assert (adapter.name, adapter.engine_name) == ("a", request.lora_name)
        names.add(request.lora_name)
    assert len(names) == 2


async def test_pinning_a_commit_reloads_an_adapter_only_where_another_is_loaded(
    engine, start_sidecar, tmp_path
):
    listed, ours, theirs = tmp_path / "adapters.json", "a" * 40, "b" * 40

    async def load(source, commit):
        request, loaded = await asyncio.wait_for(engine.loads.get(), 60)
        assert request.source_path == source
        loaded.set_result(control_pb2.LoadLoraResponse(adapter={"source_path": f"/hub/snapshots/{commit}"}))

    listed.write_text(json.dumps([{"name": "a", "source": "o/a"}]))
    sidecar = await start_sidecar(adapters=str(listed))
    await load("o/a", ours)
    (adapter,) = (await sidecar.until(WorkerState.READY)).adapters
    assert adapter.version == ours

    # Loads begin in the order of the files, so one of `a` would come before the second of these.
    pinned = {"name": "a", "source": "o/a", "commit": ours}
    for name in ("b", "c"):
        listed.write_text(json.dumps([pinned, {"name": name, "source": f"o/{name}"}]))
        await load(f"o/{name}", ours)

    listed.write_text(json.dumps([pinned | {"commit": theirs}]))
    await load(f"o/a@{theirs}", theirs)

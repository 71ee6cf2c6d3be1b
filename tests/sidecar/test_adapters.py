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

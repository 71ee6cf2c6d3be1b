"""The adapters that an engine has loaded by itself, from `--lora-modules`."""

import hashlib

from tokenyard_api.adapters import id_of
from tokenyard_api.connections import ATTEMPT_TIMEOUT
from tokenyard_api.stubs.control_pb2 import ListLorasRequest
from tokenyard_api.stubs.control_pb2_grpc import ControlStub
from tokenyard_api.stubs.link_pb2 import Activity, AdapterState


async def adapters_from_flags(control: ControlStub, activity: Activity) -> list[AdapterState]:
    """Requests call each by the engine's own name for it. Its source says which weights it has."""
    if not activity.capabilities.lora:
        return []
    listed = await control.ListLoras(ListLorasRequest(), timeout=ATTEMPT_TIMEOUT)
    return [
        AdapterState(
            name=adapter.lora_name,
            id=adapter.lora_name,
            engine_name=adapter.lora_name,
            version=hashlib.sha256(adapter.source_path.encode()).hexdigest()[:40],
        )
        for adapter in listed.adapters
        if not id_of(adapter.lora_name)
    ]

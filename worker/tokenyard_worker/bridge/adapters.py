"""LoRA adapters, kept in vLLM's own registry so that its HTTP handlers know them too.

vLLM reads an adapter's files again whenever it has pushed it out of memory, and dies if that fails. A user
may change or delete them at any time, so each load of a path gets a copy of its own.
"""

import asyncio
import shutil
import tempfile
from pathlib import Path
from typing import Any

from grpc import StatusCode

from tokenyard_api.errors import WorkerError
from tokenyard_api.stubs.control_pb2 import LoraAdapter
from tokenyard_worker.bridge.compat import names as vllm
from tokenyard_worker.bridge.compat.errors import checked
from tokenyard_worker.bridge.hub import find_adapter
from tokenyard_worker.server.host import in_background

_UNUSED_SECONDS = 60


class VllmAdapters:
    def __init__(self, models: Any, processor: Any) -> None:
        self._models, self._processor = models, processor
        # The source of each copy, by its folder.
        self._copies: dict[str, str] = {}

    def request_for(self, name: str) -> Any:
        if name not in self._models.lora_requests:
            raise WorkerError(StatusCode.NOT_FOUND, f"The adapter `{name}` is not loaded.", "lora_name")
        return self._models.lora_requests[name]

    async def load(self, name: str, source: str) -> LoraAdapter:
        if name in self._models.lora_requests or self._models.is_base_model(name):
            raise WorkerError(StatusCode.ALREADY_EXISTS, f"The name `{name}` is taken.", "lora_name")
        # The engine core would download it too, and hold up every stream meanwhile.
        folder = await asyncio.to_thread(find_adapter, source)
        try:
            if folder == source:
                self._copies[folder := tempfile.mkdtemp(prefix="adapter-")] = source
                await asyncio.to_thread(_copy, source, folder)
            request = vllm.LoadLoRAAdapterRequest(lora_name=name, lora_path=folder)
            checked(await self._models.load_lora_adapter(request))
        except BaseException:
            self._discard(folder)
            raise
        return self._describe(name)

    async def unload(self, name: str) -> LoraAdapter:
        adapter, request = self._describe(name), self.request_for(name)
        checked(await self._models.unload_lora_adapter(vllm.UnloadLoRAAdapterRequest(lora_name=name)))
        in_background(self._discard_once_unused(request))
        return adapter

    def loaded(self) -> list[LoraAdapter]:
        return [self._describe(name) for name in sorted(self._models.lora_requests)]

    def _describe(self, name: str) -> LoraAdapter:
        request = self.request_for(name)
        source = self._copies.get(request.lora_path, request.lora_path)
        return LoraAdapter(lora_id=request.lora_int_id, lora_name=name, source_path=source)

    async def _discard_once_unused(self, request: Any) -> None:
        while True:
            # vLLM's handlers choose the adapter a moment before they submit the request.
            await asyncio.sleep(_UNUSED_SECONDS)
            if all(state.lora_name != request.lora_name for state in self._processor.request_states.values()):
                self._discard(request.lora_path)
                return

    def _discard(self, folder: str) -> None:
        if self._copies.pop(folder, None):
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        for folder in list(self._copies):
            self._discard(folder)


def _copy(source: str, folder: str) -> None:
    try:
        for file in filter(Path.is_file, Path(source).glob("adapter_*")):
            shutil.copyfile(file, Path(folder, file.name))
    except OSError as error:
        raise WorkerError(StatusCode.FAILED_PRECONDITION, f"Cannot copy {source}: {error}") from None

"""LoRA adapters, kept in vLLM's own registry so that its HTTP handlers know them too."""

from asyncio import to_thread
from typing import Any

from grpc import StatusCode

from tokenyard_api.errors import WorkerError
from tokenyard_api.stubs.control_pb2 import LoraAdapter
from tokenyard_worker.bridge import internals as vllm
from tokenyard_worker.bridge.errors import checked
from tokenyard_worker.bridge.hub import find_adapter


class VllmAdapters:
    def __init__(self, models: Any) -> None:
        self._models = models

    def request_for(self, name: str) -> Any:
        if name not in self._models.lora_requests:
            raise WorkerError(StatusCode.NOT_FOUND, f"The adapter `{name}` is not loaded.", "lora_name")
        return self._models.lora_requests[name]

    async def load(self, name: str, source: str) -> LoraAdapter:
        if name in self._models.lora_requests or self._models.is_base_model(name):
            raise WorkerError(StatusCode.ALREADY_EXISTS, f"The name `{name}` is taken.", "lora_name")
        # The engine core would download it too, and hold up every stream meanwhile.
        request = vllm.LoadLoRAAdapterRequest(lora_name=name, lora_path=await to_thread(find_adapter, source))
        checked(await self._models.load_lora_adapter(request))
        return self._describe(name)

    async def unload(self, name: str) -> LoraAdapter:
        adapter = self._describe(name)
        checked(await self._models.unload_lora_adapter(vllm.UnloadLoRAAdapterRequest(lora_name=name)))
        return adapter

    def loaded(self) -> list[LoraAdapter]:
        return [self._describe(name) for name in sorted(self._models.lora_requests)]

    def _describe(self, name: str) -> LoraAdapter:
        request = self.request_for(name)
        return LoraAdapter(lora_id=request.lora_int_id, lora_name=name, source_path=request.lora_path)

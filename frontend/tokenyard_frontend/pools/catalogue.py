"""The names that requests may use, the model's and its adapters', and the ready workers behind each."""

from tokenyard_api.adapters import AdapterFile
from tokenyard_api.errors import ApiError
from tokenyard_api.options import FrontendOptions
from tokenyard_frontend.models.model import Model, adapter_id
from tokenyard_frontend.pools.routing import by_cost
from tokenyard_frontend.workers.worker import Worker


class Catalogue:
    def __init__(self, options: FrontendOptions) -> None:
        self._served_name, self._file = options.served_name, AdapterFile(options.adapters)
        self._ready: list[Worker] = []
        self._by_name: dict[str, list[Worker]] = {}
        # The model of the last worker that was ready. It stays listed while there is none.
        self.last_model: Model | None = None

    def update(self, ready: list[Worker]) -> None:
        self._file.refresh()
        self._ready, self._by_name = ready, {}
        self.last_model = ready[-1].model if ready else self.last_model
        for worker in ready:
            for name in worker.models:
                self._by_name.setdefault(name, []).append(worker)
        # The news of an adapter's new weights reaches each pod at its own time.
        for name, wanted in self._file.by_name.items():
            able = self._by_name.get(name, [])
            if current := [w for w in able if adapter_id(w.models[name].fingerprint) == wanted.id]:
                self._by_name[name] = current

    def models(self) -> dict[str, Model | None]:
        """While a rollout renames the model, it has both names."""
        models = [worker.model for worker in self._ready] or [self.last_model]
        known = {name: model for model in models if model for name in model.names}
        return {self._served_name: None} | known

    def adapters(self) -> list[str]:
        return sorted({*self._file.by_name, *self._by_name} - self.models().keys())

    def find(self, name: str | None) -> tuple[Worker, Model] | None:
        """None if it is worth waiting for a worker."""
        if able := self._by_name.get(name) if name else self._ready:
            worker = min(able, key=by_cost)
            model = worker.models[name] if name else worker.model
            return (worker, model) if model else None
        if name and name not in (names := [*self.models(), *self.adapters()]):
            problem = f"The model `{name[:256]}` does not exist. This endpoint serves: {', '.join(names)}."
            raise ApiError(404, problem, "model")
        errors = [a.error for w in self._ready for a in w.state.adapters if a.name == name and a.error]
        if errors and len(errors) == len(self._ready):
            raise ApiError(503, f"The adapter `{name}` could not be loaded: {errors[0]}", "model")
        return None

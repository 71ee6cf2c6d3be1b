"""The requests that have killed engines. Clients send a failed request again, and it would kill more."""

from hashlib import sha256
from time import monotonic

from tokenyard_api.errors import ApiError
from tokenyard_frontend.request import Request

_SECONDS = 3600
_MOST_ENTRIES = 1024


class Quarantine:
    """Remembers each by a digest of its route, its body and the model that it met."""

    def __init__(self) -> None:
        # When each is let in again. The first is the oldest.
        self._until: dict[bytes, float] = {}

    def add(self, request: Request, fingerprint: str) -> None:
        self._until.setdefault(_digest(request, fingerprint), monotonic() + _SECONDS)

    def check(self, request: Request, fingerprint: str) -> None:
        while self._until:
            oldest = next(iter(self._until))
            if len(self._until) <= _MOST_ENTRIES and monotonic() < self._until[oldest]:
                break
            del self._until[oldest]
        if self._until and _digest(request, fingerprint) in self._until:
            problem = "Engines failed while they ran this same request, so it is refused for an hour."
            raise ApiError(400, problem, final=True)


def _digest(request: Request, fingerprint: str) -> bytes:
    digest = sha256(f"{fingerprint} {request.route} ".encode())
    digest.update(request.raw)
    return digest.digest()

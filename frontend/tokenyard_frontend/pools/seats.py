"""The limit on waiting work. A request has a seat from when it is parsed until it ends."""

from tokenyard_api.errors import ApiError
from tokenyard_frontend.interrupts import Interruptible
from tokenyard_frontend.pools.pool import Pool
from tokenyard_frontend.pools.tickets import next_order
from tokenyard_frontend.request import Request


class Seat(Interruptible):
    """Held in a `with` block, which raises `ApiError` if the request is displaced or the frontend stops."""

    __slots__ = ("_choices", "_seats", "_unplaced", "order", "places")

    def __init__(self, seats: "Seats", request: Request) -> None:
        super().__init__()
        self._seats = seats
        self._choices = max(1, request.choices)
        self._unplaced = 0
        self.order = next_order(request.priority)
        # How much of the queue it takes: each waiting choice, and one for all the inputs of a batch.
        self.places = 0
        self.set_unplaced(self._choices)

    def set_unplaced(self, pieces: int) -> None:
        """So many pieces of its work are neither done nor at a worker."""
        places = min(pieces, self._choices)
        self._seats.taken += places - self.places
        self._unplaced = pieces
        self.places = places

    def note_start(self) -> None:
        self.set_unplaced(self._unplaced - 1)
        self._seats.protect(self)

    def note_return(self) -> None:
        self.set_unplaced(self._unplaced + 1)

    def displace(self, error: ApiError) -> None:
        self._choices = 0
        self.set_unplaced(0)
        self._seats.protect(self)
        self.interrupt(error)

    def release(self, error: BaseException | None) -> None:
        self.set_unplaced(0)
        self._seats.remove(self)


class Seats:
    """All open requests, and how much of the queue they take."""

    def __init__(self, limit: int, pool: Pool) -> None:
        self._limit = limit
        self._pool = pool
        self.open: set[Seat] = set()
        self.taken = 0
        # Those of which nothing has started, by priority and then in their order of arrival.
        self._displaceable: dict[int, dict[Seat, None]] = {}

    def take(self, request: Request) -> Seat:
        """If the queue is full, less urgent requests give up their places, or this one is refused."""
        excess = self.taken + max(1, request.choices) - self._limit
        if excess > 0:
            self._make_room(request, excess)
        seat = Seat(self, request)
        self.open.add(seat)
        self._displaceable.setdefault(request.priority, {})[seat] = None
        return seat

    def protect(self, seat: Seat) -> None:
        if peers := self._displaceable.get(seat.order.priority):
            peers.pop(seat, None)
            if not peers:
                del self._displaceable[seat.order.priority]

    def remove(self, seat: Seat) -> None:
        self.protect(seat)
        self.open.discard(seat)

    def _make_room(self, request: Request, excess: int) -> None:
        # Slots that are left while work waits are of no use to that work.
        free_slots = 0 if self._pool.queued else self._pool.free_slots
        excess -= free_slots
        # A request with more choices than the queue has places may still wait there alone.
        if self._limit or free_slots:
            excess = min(excess, self.taken)
        displaced = []
        less_urgent = (priority for priority in self._displaceable if priority > request.priority)
        for priority in sorted(less_urgent, reverse=True):
            for seat in reversed(self._displaceable[priority]):
                if excess <= 0:
                    break
                displaced.append(seat)
                excess -= seat.places
        if excess > 0:
            problem = f"The workers are busy, and {self.taken} requests wait already (frontend.limits.queue)."
            raise ApiError(429, problem)
        for seat in displaced:
            problem = (
                "The queue is full, and a more urgent request took this one's place (frontend.limits.queue)."
            )
            seat.displace(ApiError(429, problem))

"""The limit on waiting work. A request has a seat from when it is parsed until it ends."""

from tokenyard_api.errors import ApiError
from tokenyard_frontend.interrupts import Interruptible
from tokenyard_frontend.pools.pool import Pool
from tokenyard_frontend.pools.tickets import next_order
from tokenyard_frontend.request import Request


class Seat(Interruptible):
    """Held in a `with` block, which raises `ApiError` if the request is displaced or the frontend stops."""

    __slots__ = ("_choices", "_overbooked", "_seats", "_unplaced", "order", "places")

    def __init__(self, seats: "Seats", request: Request, overbooked: bool) -> None:
        super().__init__()
        self._seats = seats
        self._choices = max(1, request.choices)
        self._unplaced = 0
        self._overbooked = overbooked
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

    def confirm(self) -> None:
        """The request is valid. If it came into a full queue, less urgent ones now give up their places."""
        if self._overbooked:
            self._overbooked = False
            self._seats.displace_for(self)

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
        """A full queue refuses the request, unless enough less urgent ones could make room for it."""
        places = max(1, request.choices)
        excess = self._excess(self.taken, places)
        if excess > 0 and excess > sum(seat.places for seat in self._less_urgent(request.priority, excess)):
            problem = f"The workers are busy, and {self.taken} requests wait already (frontend.limits.queue)."
            raise ApiError(429, problem)
        seat = Seat(self, request, overbooked=excess > 0)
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

    def displace_for(self, seat: Seat) -> None:
        excess = min(seat.places, self._excess(self.taken - seat.places, seat.places))
        for other in self._less_urgent(seat.order.priority, excess):
            problem = "A more urgent request took this one's place in the full queue (frontend.limits.queue)."
            other.displace(ApiError(429, problem))

    def _excess(self, taken: int, more: int) -> int:
        """How many places are missing."""
        if taken + more <= self._limit:
            return 0
        # Slots that are left while work waits are of no use to that work.
        free_slots = 0 if self._pool.queued else self._pool.free_slots
        excess = taken + more - self._limit - free_slots
        # A request with more choices than the queue has places may still wait there alone.
        return min(excess, taken) if self._limit or free_slots else excess

    def _less_urgent(self, priority: int, places: int) -> list[Seat]:
        """The least urgent first, until they have so many places."""
        found: list[Seat] = []
        for level in sorted((level for level in self._displaceable if level > priority), reverse=True):
            for seat in reversed(self._displaceable[level]):
                if places <= 0:
                    return found
                found.append(seat)
                places -= seat.places
        return found

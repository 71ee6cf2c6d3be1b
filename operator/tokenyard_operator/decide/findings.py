"""What is found out about one part of a deployment."""

from typing import Literal, NamedTuple, Self

from tokenyard_operator.decide.troubles import Trouble


class Finding(NamedTuple):
    """A condition without its type."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    # False for what passes by itself.
    stalls: bool = False
    is_trouble: bool = False

    @classmethod
    def of(cls, trouble: Trouble) -> Self:
        return cls("False", str(trouble.reason), trouble.message, trouble.stalls, is_trouble=True)

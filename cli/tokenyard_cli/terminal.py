"""Output. Text from files, clusters and models is shown as text: never as markup or control codes."""

import re

from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def printable(text: object) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", str(text))


def note(text: object, style: str = "") -> None:
    err.print(printable(text), style=style)

"""A vLLM platform plugin for machines without a GPU."""


def register() -> str | None:
    return None

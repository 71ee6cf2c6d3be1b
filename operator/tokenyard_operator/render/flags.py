"""The user's `args` as the words of a command line, and the few of vLLM's flags that the operator reads."""

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tokenyard_api.options import PoolName
from tokenyard_api.resource.spec import Spec

_FLAG = re.compile(r"(--?[A-Za-z][-\w.]*)(=|\s+|$)(.*)", re.DOTALL)
# A backslash that continues a command on the next line, as pasted with or without that line.
_CONTINUATION = re.compile(r"(^|\s)\\[ \t]*(\r?\n|$)")
# A value in quotes, or one that more flags follow.
_FOR_A_SHELL = re.compile(r"""['"]|(.*\s)?--?[A-Za-z]""", re.DOTALL)


class UserFlags(NamedTuple):
    for_engine: list[str]
    # Those of vLLM's `--allowed-origins`, which is the frontend's business here.
    origins: list[str]


def user_flags(spec: Spec, pool: PoolName) -> UserFlags:
    words = [word for item in (*spec.engine.args, *spec.pools[pool].args) for word in _words(item)]
    value, others = take(words, "--allowed-origins")
    with suppress(ValueError, RecursionError):
        origins = json.loads(value or "")
        if isinstance(origins, list) and all(isinstance(origin, str) for origin in origins):
            return UserFlags(others, origins)
    # The engine refuses a value that is no list of origins, in vLLM's own words.
    return UserFlags(words, [])


def take(words: Sequence[str], *names: str) -> tuple[str | None, list[str]]:
    """The last value of a flag, and the words without it. As in vLLM, `_` may stand for `-`."""
    value, others = None, []
    remaining = iter(words)
    for word in remaining:
        flag, equals, joined = word.partition("=")
        if flag.replace("_", "-") in names:
            value = joined if equals else next(remaining, None)
        else:
            others.append(word)
    return value, others


def _words(item: str) -> list[str]:
    """People write a flag and its value as one item of the list, and paste parts of a command line."""
    text = _CONTINUATION.sub(" ", item).strip()
    if not (parts := _FLAG.fullmatch(text)):
        if text == item.strip():
            return [item]
        return [text] if text else []
    flag, joint, value = parts.groups()
    is_json_or_template = value.startswith(("{", "["))
    several_values = joint.isspace() and len(value.split()) > 1
    if not is_json_or_template and (several_values or _FOR_A_SHELL.match(value)):
        with suppress(ValueError):
            return shlex.split(text)
    return [flag, value] if joint.isspace() else [text]

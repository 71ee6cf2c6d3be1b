"""How many published `vllm serve` commands, pasted into `engine.args`, give the flags that bash would.

It reads the code blocks in the guides of vLLM's recipes. Bash only splits them: it is restricted, has no
programs, and is not given a command with a substitution, a pipe or a redirection. Such a one counts as
missed. A placeholder for the model is filled in, as `spec.model` does.
"""

import argparse
import re
import shutil
import subprocess
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import yaml

from tokenyard_api.resource.spec import Engine, Spec
from tokenyard_cli.up.environment import expand
from tokenyard_operator.render.flags import ArgsRefused, user_flags

_BLOCK = re.compile(r"^[ \t]*```.*?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_WORD = r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|[^\s'"])"""
_BLANK = r"(?:[ \t]|\\[ \t]*\n)"
_COMMAND = re.compile(
    rf"^[ \t]*((?:\w+={_WORD}*{_BLANK}+)*vllm serve(?:{_BLANK}|#[^\n]*|{_WORD})*)", re.DOTALL | re.MULTILINE
)
_SETTING = re.compile(r"^[ \t]*((?:export )?\w+=\S+)[ \t]*$", re.MULTILINE)
_NO_MODEL = re.compile(r"""vllm serve +(<.*?>|"?\$[{\w}]+"?|\.\.\.)(?=\s|$)""")
_MORE_THAN_WORDS = re.compile(r"\$\(|`|[|<>;]")


def guides(sdist: Path) -> Iterator[str]:
    with tarfile.open(sdist) as files:
        for member in files:
            is_recipe = "/recipes/models/" in member.name and member.name.endswith(".yaml")
            if is_recipe and (file := files.extractfile(member)):
                yield yaml.safe_load(file).get("guide", "")


def commands(text: str) -> Iterator[str]:
    """Each with the variables that its block has set before it."""
    for block in _BLOCK.findall(text):
        for found in _COMMAND.finditer(block):
            yield "\n".join([*_SETTING.findall(block[: found.start()]), found[1]])


def words_of_bash(command: str) -> list[str] | None:
    """What follows `vllm serve`."""
    unquoted = re.sub(r"'[^']*'", "", command)
    if _MORE_THAN_WORDS.search(unquoted):
        return None
    # Blanks after a backslash break the command in a shell too, and are no part of what it means.
    script = "vllm() { printf '%s\\0' \"$@\"; }\n" + re.sub(r"\\[ \t]+\n", "\\\\\n", command) + "\n\nwait"
    bash = [shutil.which("bash") or "bash", "--restricted", "--norc", "-u", "-c", script]
    done = subprocess.run(bash, env={"PATH": "/nonexistent"}, capture_output=True, text=True, timeout=10)
    return done.stdout.split("\0")[1:-1] if done.stdout else None


def outcome(items: list[str]) -> str:
    command = "\n".join(items)
    expected = words_of_bash(_NO_MODEL.sub("vllm serve org/model", command))
    model = (command.partition("vllm serve")[2].split() or [""])[0]
    if expected and not expected[0].startswith("-"):
        model = expected.pop(0)
    try:
        flags = user_flags(Spec.model_construct(model=model, engine=Engine(args=items)), "workers")
    except ArgsRefused as refusal:
        return f"refused: {re.sub(r'variable [^:]+', 'variable NAME', str(refusal))}"
    variables: dict[str, str] = {}
    for name, value in flags.variables.items():
        variables[name] = expand(value, variables)
    return (
        "same"
        if [expand(word, variables) for word in flags.for_engine] == expected
        else f"DIFFERS: {command}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.operator_pasting", description=__doc__)
    parser.add_argument("sdist", type=Path, help="as scripts/vllm_sdist.py fetches it")
    texts = guides(parser.parse_args().sdist)
    found = list(dict.fromkeys(command for text in texts for command in commands(text)))
    for form, outcomes in {
        "as one item": [outcome([command]) for command in found],
        "as an item for each line": [outcome([line.strip() for line in c.splitlines()]) for c in found],
    }.items():
        print(f"{len(found)} commands, {form}")
        for text, count in Counter(outcomes).most_common():
            print(f"{count:6} {text}")

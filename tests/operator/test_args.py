"""Command lines that are pasted into `args`."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.operator import resource
from tests.support.simulation import Simulation
from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render import shell
from tokenyard_operator.render.flags import ArgsRefused, user_flags

COMMAND = """\
# Two nodes need more.
export SIZE=8
VLLM_USE_DEEP_GEMM=1 \\
  vllm serve org/model \\
    --tensor-parallel-size $SIZE \\
    --served-model-name m alias \\
    --speculative-config '{
      "method": "mtp"
    }' \\
    --compilation-config \\
      '{"level": 3}' \\
    --hf-overrides="{\\"a\\": ${SIZE}}" \\
    --stop a#b  # the last one
"""
FLAGS = [
    *("--tensor-parallel-size", "$(SIZE)", "--served-model-name", "m", "alias"),
    *("--speculative-config", '{\n      "method": "mtp"\n    }', "--compilation-config", '{"level": 3}'),
    *('--hf-overrides={"a": $(SIZE)}', "--stop", "a#b"),
]


def flags(args, **pool):
    parsed = InferenceDeployment.parse(resource(engine={"args": args}, workers=pool))
    return user_flags(parsed.spec, "workers")


@pytest.mark.parametrize("items", [[COMMAND], COMMAND.splitlines(), [COMMAND.replace("\\\n", "\\ \r\n")]])
def test_a_whole_command_gives_its_flags_and_its_variables(items):
    found = flags(items)
    assert (found.for_engine, found.variables) == (FLAGS, {"SIZE": "8", "VLLM_USE_DEEP_GEMM": "1"})


def test_a_manifests_own_list_of_words_works_too():
    assert flags(["vllm", "serve", "org/model", "--seed", "1"]).for_engine == ["--seed", "1"]


@pytest.mark.parametrize("model", ["<your model>", "$MODEL", '"${MODEL}"', "...", ""])
def test_a_placeholder_stands_for_the_specs_model(model):
    assert flags([f"vllm serve {model} --stop $'a b'"]).for_engine == ["--stop", "a b"]


def test_a_variable_may_come_from_env():
    assert flags(["-tp $N"], env=[{"name": "N", "value": "2"}]).for_engine == ["-tp", "$(N)"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("vllm serve org/other --seed 1", "another model"),
        ("docker run image vllm serve org/model", "another command"),
        ("vllm serve org/model --port $PORT", "variable PORT"),
        ("vllm serve org/model --seed 1 | tee log", r"unquoted \|"),
        ("vllm serve org/model --seed <n>", "unquoted <"),
        ("vllm serve org/model --host $(hostname -i)", "substitution"),
        ('vllm serve org/model --host "`hostname`"', "substitution"),
        ("vllm serve org/model --stop 'a", "never closed"),
    ],
)
def test_what_only_a_shell_could_do_is_named(line, words):
    with pytest.raises(ArgsRefused, match=words):
        flags([line])


def test_args_that_are_refused_stall_the_edit_and_change_no_pod():
    cluster = Simulation()
    pods = set(cluster.pods)
    stalled = cluster.apply(engine={"args": ["--port $PORT"]}).condition("Stalled")
    assert stalled["reason"] == "BadEngineFlag" and "PORT" in stalled["message"] and set(cluster.pods) == pods


PIECES = [
    "a",
    "-b=1",
    " ",
    " \\\n",
    "'c \"\\ d'",
    '"e \'\\" \\\\ \\f"',
    "\\g",
    "\\'",
    "h#",
    "é",
    "''",
    '"\\$"',
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_words_are_those_of_sh(text):
    script = f"set -- {text}\nfor word; do printf '%s\\0' \"$word\"; done"
    printed = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    assert shell.split(text)[0] == printed.split("\0")[:-1]

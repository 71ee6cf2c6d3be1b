"""Help, completion and exit codes, through the installed programs."""

import os
import sys
from pathlib import Path

from tests.support.cluster import run

BIN = Path(sys.executable).parent


def test_the_shell_completes_commands():
    asking = {"_TOKENYARD_COMPLETE": "complete_bash", "COMP_WORDS": "tokenyard val", "COMP_CWORD": "1"}
    assert run(BIN / "tokenyard", env=os.environ | asking).stdout == "validate\n"


def test_wrong_usage_exits_with_2(cli):
    assert cli("status").exit_code == cli("up", "file.yaml", "--port=0").exit_code == 2


def test_a_missing_file_exits_with_1(cli):
    result = cli("validate", "missing.yaml")
    assert (result.exit_code, result.stderr) == (1, "missing.yaml: No such file or directory\n")


def test_a_missing_kubectl_exits_with_3(cli, tmp_path):
    result = cli("status", "chat", env={"PATH": str(tmp_path)})
    assert (result.exit_code, result.stderr) == (3, "This command needs kubectl on the PATH.\n")

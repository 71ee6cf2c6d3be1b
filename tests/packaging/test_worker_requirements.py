"""What Dockerfile.worker adds to its base, without building it."""

import re
import sys

from tests.support.cluster import ROOT, run


def test_the_image_gets_what_pools_and_s3_need_and_keeps_the_bases_vllm():
    (command,) = re.findall(r"python3 (.*) >requirements.txt", (ROOT / "Dockerfile.worker").read_text())
    listed = run("sh", "-c", f'"$0" {command}', sys.executable, cwd=ROOT).stdout
    names = set(re.findall(r"^[\w-]+", listed, re.MULTILINE))
    assert {"grpcio", "nixl", "runai-model-streamer"} <= names
    assert "vllm" not in names

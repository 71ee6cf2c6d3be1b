"""`make demo`: serves an example with `tokenyard up`, and streams one answer from it."""

import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

from project import ROOT

TOKENYARD = (sys.executable, "-P", "-m", "tokenyard_cli")
QUESTION = "In one sentence, what is Kubernetes?"


def choose_port() -> int:
    with suppress(OSError), socket.create_server(("127.0.0.1", 8000)):
        return 8000
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def choose_example() -> str:
    if find_spec("vllm"):
        return "cpu.yaml"
    print("vLLM cannot be installed here (it needs Linux), so this runs the mock, whose answers are made up.")
    return "mock.yaml"


def ask(server: subprocess.Popen[str]) -> int:
    assert server.stdout
    if not (ready := server.stdout.readline()):
        return server.wait()
    url = ready.split()[-1]
    print(f"{ready}\n> {QUESTION}", flush=True)
    failed = subprocess.call([*TOKENYARD, "chat", url, QUESTION, "--max-tokens=100", "--temperature=0"])
    if not failed and sys.stdin.isatty() and sys.stdout.isatty():
        print(f"\nStill serving the OpenAI API at {url}. Ctrl-C stops it.")
        server.wait()
    return failed


def main() -> int:
    command = [
        *TOKENYARD,
        "up",
        str(ROOT / "manifests/examples" / choose_example()),
        f"--port={choose_port()}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            code = ask(server)
        except KeyboardInterrupt:
            # The terminal has interrupted the server too.
            return server.wait()
        server.terminate()
        return code


if __name__ == "__main__":
    sys.exit(main())

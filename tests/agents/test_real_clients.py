"""Programs that we did not write, each in a network namespace from which it reaches only the frontend."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from tests.support import isolated
from tests.support.programs import from_npm, from_pypi
from tests.support.scripts import SLOW, tool_call

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive]

HERE = Path(__file__).parent
URL = "http://127.0.0.1:8000"
LONG = "to the" + " ferry" * 150 + " 東京"
CODEX_CONFIG = f"""
model = "m"
model_provider = "tokenyard"

[model_providers.tokenyard]
name = "Tokenyard"
base_url = "{URL}/v1"
wire_api = "responses"
# A retry would hide a broken stream.
request_max_retries = 0
stream_max_retries = 0
"""


async def run_isolated(frontend, folder, *command, **env):
    """Returns what it printed."""
    path = folder / "door"
    relay = isolated.relay_to(lambda: asyncio.open_connection("127.0.0.1", frontend.options.port))
    server = await asyncio.start_unix_server(relay, path)
    process = await asyncio.create_subprocess_exec(
        *(
            "unshare",
            "--map-root-user",
            "--net",
            sys.executable,
            "-P",
            isolated.__file__,
            path,
            "8000",
            *command,
        ),
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": str(folder), **env},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate()
    server.close()
    assert process.returncode == 0, output.decode()[-4000:]
    return output.decode()


def two_calls(call):
    slowly = LONG.replace("the", f"the{SLOW}").replace(" 東", f"{SLOW} 東")
    turns = (f"I will.\n{call('first', slowly)}", call("second", "back"), "Both are written.")
    return [f"<think>\nHm.\n</think>\n\n{turn}" for turn in turns]


async def test_agents_finish_their_tasks_although_the_engine_is_killed_inside_a_call(
    scripts, doomed, served, yard, tmp_path_factory
):
    notes = two_calls(lambda name, text: tool_call("note", name=name, text=text))
    commands = two_calls(lambda name, text: tool_call("exec_command", cmd=f"printf '{text}' > {name}"))
    codex = ("exec", "--skip-git-repo-check", "--sandbox=danger-full-access")
    agents = {
        "codex": (from_npm("@openai/codex@0.177.4") / "codex", *codex, scripts.write("codex", *commands)),
        "anthropic": (sys.executable, HERE / "anthropic_agent.py", URL, scripts.write("anthropic", *notes)),
        "openai": (
            *(from_pypi("openai-agents==0.30.0") / "bin/python", HERE / "openai_agent.py", URL),
            scripts.write("openai", *notes),
        ),
    }
    folders = {name: tmp_path_factory.mktemp(name) for name in agents}
    (folders["codex"] / ".codex").mkdir()
    (folders["codex"] / ".codex/config.toml").write_text(CODEX_CONFIG)
    worker = yard.worker(doomed)
    frontend = yard.frontend(worker, wait_for_worker=300).wait_for_workers()

    def kill():
        scripts.wait_until_slow(*agents)
        doomed.kill()
        worker.kill()
        yard.worker(served.sidecar.engine, link_port=worker.options.link_port)

    runs = (run_isolated(frontend, folders[name], *command) for name, command in agents.items())
    *outputs, _ = await asyncio.gather(*runs, asyncio.to_thread(kill))
    for output, folder in zip(outputs, folders.values(), strict=True):
        assert "Both are written." in output
        assert [(folder / name).read_text() for name in ("first", "second")] == [LONG, "back"]
    requests = [json.loads(line) for line in frontend.output().splitlines() if '"Request"' in line]
    moved = sorted(request["route"] for request in requests if request["moves"])
    assert moved == ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
    assert [request["status"] for request in requests if request["model"]] == [200] * 9


TASK = """
task: capitals
dataset_path: json
dataset_kwargs: {data_files: {test: capitals.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: [Paris, Rome]
doc_to_target: answer
metric_list: [{metric: acc}]
"""


async def test_lm_eval_scores_with_the_remote_tokenizer(bridge_frontend, tmp_path):
    (tmp_path / "capitals.yaml").write_text(TASK)
    rows = [{"country": "France", "answer": 0}, {"country": "Italy", "answer": 1}]
    (tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = f"model=m,base_url={URL}/v1/completions,tokenizer_backend=remote"
    command = [from_pypi("lm-eval[api]==0.4.13") / "bin/lm_eval", "--model=local-completions"]
    command += [f"--model_args={arguments}", "--tasks=capitals", "--include_path=.", "--output_path=out"]
    await run_isolated(bridge_frontend, tmp_path, *command, HF_HUB_OFFLINE="1")
    (results,) = tmp_path.glob("out/*/results*.json")
    assert json.loads(results.read_text())["results"]["capitals"]["acc,none"] == 1

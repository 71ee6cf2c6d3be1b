"""The same comparison, on a model with parsers, tools in its template, and sampling defaults of its own."""

import json
import shutil

import pytest

from tests.parity.cases import WITH_PARSERS
from tests.parity.comparison import ask_all, assert_same
from tests.support.engines import launch_bridge
from tests.support.vllm_serve import launch_vllm_serve

pytestmark = pytest.mark.vllm

TEMPLATE = """\
{% if messages[0].content == 'reject' %}{{ raise_exception('It takes no such message.') }}{% endif %}
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}"""
FULL_STOP = 30
DEFAULTS = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 9, "eos_token_id": [2, FULL_STOP]}


@pytest.mark.gpu
def test_tools_reasoning_and_the_models_defaults_give_the_same_answers(thinking_model, yard, tmp_path):
    model = shutil.copytree(thinking_model, tmp_path / "model", symlinks=True)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (model / "generation_config.json").write_text(json.dumps(DEFAULTS))
    parsers = ("--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3")
    oracle = yard.enter_context(launch_vllm_serve(tmp_path, *parsers, model=str(model)))
    bridge = launch_bridge(tmp_path, model=str(model), tool_parser="hermes", reasoning_parser="qwen3")
    frontend = yard.frontend(yard.worker(yard.enter_context(bridge).wait_ready())).wait_for_workers()
    assert frontend.report().workers[0].capabilities.tokenizer == "frontend"

    theirs = ask_all(oracle.wait_ready().client, WITH_PARSERS)
    assert_same(WITH_PARSERS, theirs, ask_all(frontend.client, WITH_PARSERS))
    replies = str([answer.result() for answer in theirs])
    for seen in (
        "'reasoning'",
        "'finish_reason': 'tool_calls'",
        f"'stop_reason': {FULL_STOP}",
        "no such message",
    ):
        assert seen in replies

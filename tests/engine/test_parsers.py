"""vLLM's real parsers on scripted tokens, because the test model is too small to call tools by itself."""

import json
from dataclasses import replace
from functools import cache

import pytest

from tests.engine.calls import Recorder, join_deltas, request
from tokenyard_worker.server.engine import Job

pytestmark = pytest.mark.vllm

NOTE = {"name": "note", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": NOTE}]
HERMES = '<tool_call>\n{"name": "note", "arguments": {"text": "%s"}}\n</tool_call>'
XML = "<tool_call>\n<function=note>\n<parameter=text>\n%s\n</parameter>\n</function>\n</tool_call>"
TWO_CALLS = f"<think>Hm 🙂</think>Sure.{HERMES % '東京'}{HERMES % 'b'}"


@pytest.fixture(scope="module")
def script(vllm_config):
    from vllm.renderers import renderer_from_config
    from vllm.renderers.online_renderer import OnlineRenderer

    base = renderer_from_config(vllm_config)

    @cache
    def renderer(tools, reasoning):
        return OnlineRenderer(
            vllm_config.model_config,
            base,
            request_logger=None,
            chat_template=None,
            chat_template_content_format="auto",
            enable_auto_tools=True,
            tool_parser=tools,
            reasoning_parser=reasoning,
        )

    return lambda text, parsers=("hermes", "qwen3"), **options: Script(renderer(*parsers), text, **options)


class Script:
    def __init__(self, renderer, text, body=None, stopping=None, finish="stop"):
        tokenizer = renderer.renderer.tokenizer
        self.renderer, self.finish, self.aborted = renderer, finish, False
        self.tokens = tokenizer.encode(text) + [tokenizer.eos_token_id] * (finish == "stop")
        prompt = tokenizer.encode("<|im_start|>assistant\n")
        self.job = Job(
            id="job",
            request=request(prompt, 500, stopping=stopping or {}),
            prompt=prompt,
            max_tokens=500,
            final_only=False,
            wants_text=False,
            chat_request=json.dumps({"tools": TOOLS} | (body or {})).encode(),
        )

    async def play(self, sent=0, step=1, whole=False, progress=False):
        """What a worker parses that takes over after `sent` tokens, and whose engine gives `step` at once."""
        from vllm.outputs import CompletionOutput, RequestOutput

        from tokenyard_worker.bridge.compat.chat import ChatAnswer, ChatRequest
        from tokenyard_worker.bridge.compat.outputs import OutputAdapter
        from tokenyard_worker.bridge.compat.sampling import sampling_params

        job, sink = (
            replace(self.job, sent=self.tokens[:sent], final_only=whole, progress=progress),
            Recorder(),
        )
        chat = await ChatRequest.of(self.renderer, job)
        self.params = sampling_params(job, {}, chat.sampling())
        answer = await ChatAnswer.start(chat, job, self.params)
        adapter = OutputAdapter(job, sink, answer, lambda: setattr(self, "aborted", True))
        step = len(self.tokens) if whole and not progress else step
        for start in range(sent, len(self.tokens), step):
            last = start + step >= len(self.tokens)
            new = CompletionOutput(
                0,
                "",
                self.tokens[start : start + step],
                None,
                None,
                finish_reason=self.finish if last else None,
            )
            adapter.put(RequestOutput("job", None, job.prompt, None, [new], finished=last))
        self.reported = [token for response, _ in sink.events for token in response.outputs.token_ids]
        self.finish_info = sink.events[-1][0].outputs.finish_info
        return [parsed for _, parsed in sink.events]


def outcome(parsed):
    reasoning, content, calls = join_deltas(each.get("delta") or each.get("message") for each in parsed)
    assert all(call["ids"] == 1 and call["name"] == "note" for call in calls)
    assert not any(each["finish_reason"] for each in parsed[:-1])
    return (
        reasoning,
        content,
        [json.loads(call["arguments"])["text"] for call in calls],
        parsed[-1]["finish_reason"],
    )


@pytest.mark.parametrize(
    ("parsers", "call"),
    [(("hermes", "deepseek_r1"), HERMES), (("hermes", "qwen3"), HERMES), (("qwen3_coder", "qwen3"), XML)],
    ids=["hermes-r1", "hermes-qwen3", "coder-qwen3"],
)
async def test_the_message_is_the_same_wherever_the_stream_is_cut(script, parsers, call):
    answer = script(f"<think>Hm 🙂</think>Sure.{call % '東京'}{call % 'b'}", parsers)
    expected = ("Hm 🙂", "Sure.", ["東京", "b"], "tool_calls")
    assert outcome(await answer.play(whole=True)) == expected
    unbroken = await answer.play()
    assert unbroken[-1]["reasoning_tokens"] > 0
    for cut in range(len(answer.tokens)):
        assert outcome(unbroken[:cut] + await answer.play(sent=cut, step=cut % 5 + 1)) == expected
        assert (answer.reported, answer.finish_info.num_output_tokens) == (
            answer.tokens[cut:],
            len(answer.tokens),
        )


@pytest.mark.parametrize("whole", [False, True])
async def test_tool_choice_and_the_clients_other_wishes_are_kept(script, whole):
    async def played(**body):
        return outcome(await script(TWO_CALLS, body=body).play(whole=whole))

    assert (await played(tool_choice="none"))[2:] == ([], "stop")
    assert (await played(parallel_tool_calls=False))[2:] == (["東京"], "tool_calls")
    assert (await played(include_reasoning=False))[:2] == ("", "Sure.")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "note"}}])
async def test_a_forced_call_gets_a_grammar(script, choice):
    answer = script(f"<think></think>{HERMES % 'a'}", body={"tool_choice": choice})
    assert outcome(await answer.play())[2] == ["a"]
    assert "note" in answer.params.structured_outputs.structural_tag
    assert not answer.params.skip_special_tokens


async def test_a_call_that_is_cut_short_finishes_with_length(script):
    parsed = await script(TWO_CALLS[:-20], finish="length").play()
    assert [each["finish_reason"] for each in parsed if each["finish_reason"]] == ["length"]


async def test_a_stop_string_is_matched_across_any_cut(script):
    answer = script("<think>a</think>One, two, three, four and five.", stopping={"stop_strings": [", three"]})
    expected = ("a", "One, two", [], "stop")
    assert outcome(await answer.play(whole=True)) == expected
    unbroken = await answer.play()
    assert (answer.aborted, answer.finish_info.stop_string, unbroken[-1]["stop_reason"]) == (
        True,
        ", three",
        ", three",
    )
    for cut in range(len(unbroken)):
        assert outcome(unbroken[:cut] + await answer.play(sent=cut, step=3)) == expected
        assert answer.finish_info.num_output_tokens == len(unbroken)


@pytest.mark.parametrize("stop", [[], ["ure."]])
async def test_a_whole_answer_reports_its_tokens_on_the_way_and_continues_from_them(script, stop):
    answer = script(TWO_CALLS, stopping={"stop_strings": stop})
    expected, tokens = outcome(await answer.play(whole=True)), answer.reported
    for cut in range(len(tokens) - 3):
        *on_the_way, last = await answer.play(sent=cut, step=2, whole=True, progress=True)
        assert on_the_way and not any(on_the_way)
        assert (outcome([last]), answer.reported) == (expected, tokens[cut:])

"""The benchmark gives no figure for a reply that is not whole."""

import json
from types import SimpleNamespace

import pytest

from benchmarks.serving import contestants, report
from benchmarks.serving.load import (
    BadReplyError,
    Load,
    Reply,
    Timing,
    verify,
    verify_growth,
    verify_overlap,
    verify_pace,
)
from benchmarks.serving.model import TICK
from benchmarks.serving.processes import Stack

LOAD = Load(1, 1, tokens=3)
INDEX = {"one": 0, "two": 1, "three": 2}
PLAIN = SimpleNamespace(index=INDEX, calls=lambda _: False, parts=lambda _: (0, 3, 0))
AGENT = SimpleNamespace(index=INDEX, calls=lambda _: True, parts=lambda _: (1, 1, 1))


def stream(deltas, reason, counted=3, end=b"data: [DONE]\n\n"):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks.append({"choices": [{"delta": {}, "finish_reason": reason}]})
    chunks.append({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": counted}})
    events = [*(f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks), end]
    return Reply(0, [(at, part) for at, event in enumerate(events, 1) for part in (event[:9], event[9:])])


def reply(words, reason="length", **more):
    return stream([{"content": f" {word}"} for word in words.split()], reason, **more)


def call(first="reasoning", name="tool_0", arguments='{"text": " three"}', reason="tool_calls"):
    function = {"name": name, "arguments": arguments}
    return stream([{first: " one"}, {"content": " two"}, {"tool_calls": [{"function": function}]}], reason)


def test_the_wait_in_the_engine_is_not_counted():
    assert verify(reply("three one two"), PLAIN, LOAD) == (1 - 2 * TICK, [1, 1], 1, 9)
    assert verify(call(), AGENT, LOAD) == (1, [1], 1, 9)


@pytest.mark.parametrize(
    ("broken", "script"),
    [
        (reply("one two"), PLAIN),
        (reply("one two two"), PLAIN),
        (reply("one three two"), PLAIN),
        (reply("one two three", reason="stop"), PLAIN),
        (reply("one two three", counted=2), PLAIN),
        (reply("one two three", end=b""), PLAIN),
        (call(first="content"), AGENT),
        (call(name="other"), AGENT),
        (call(arguments='{"text": " three"'), AGENT),
        (call(arguments='{"text": " one"}'), AGENT),
        (call(reason="stop"), AGENT),
    ],
)
def test_a_broken_reply_is_refused(broken, script):
    with pytest.raises(BadReplyError):
        verify(broken, script, LOAD)


def test_text_in_batches_and_prompts_that_lack_a_part_are_refused():
    verify_pace([Timing(0, [0.02, 0.04, 0.019], 0)])
    with pytest.raises(BadReplyError, match="each step"):
        verify_pace([Timing(0, [0, 0, 0.06], 0)])
    turns = LOAD._replace(prompt=30_000)
    verify_growth([Timing(0, [], 0, 31_100), Timing(0, [], 0, 32_100)], turns)
    with pytest.raises(BadReplyError, match="28600 of 31000"):
        verify_growth([Timing(0, [], 0, 28_600)], turns)


def test_streams_that_waited_for_others_to_end_are_refused():
    early, overlapping, late = (Timing(0, [1, 1], began) for began in (0, 1.5, 2.5))
    verify_overlap([early, overlapping])
    with pytest.raises(BadReplyError, match="only 2 of 3 streams"):
        verify_overlap([early, overlapping, late])


def test_a_ratio_is_of_the_medians_and_a_miss_is_marked():
    ours = [{"frontend": 20.0, "engine": engine} for engine in (10.0, 40.0, 500.0)]
    results = {"token_cpu_256": {"tokenyard": ours, "dynamo": [{"frontend": 100.0}] * 3}}
    assert report.ratios(results) == {"token_cpu_256": 0.6}
    assert "| 60.0 (30.0–520) | 100 (100–100) | 0.60, missed |" in report.markdown(
        results, ["tokenyard", "dynamo"], 3
    )


def test_a_route_that_the_peer_lacks_is_held_against_another_figure():
    results = {
        "agent_turn_cpu": {"tokenyard": [{"all": 5.0}], "dynamo": [{"all": 10.0}]},
        "messages_turn_cpu": {"tokenyard": [{"all": 6.0}]},
        "responses_turn_cpu": {"tokenyard": [{"all": 7.0}]},
    }
    assert list(report.ratios(results).values()) == [0.5, 0.6, 1.4]


def test_there_is_no_ratio_without_the_peer_or_a_target():
    runs = [{"all": 5.0}]
    assert report.ratios({"engine_memory": {"tokenyard": runs, "dynamo": runs}}) == {}
    printed = report.markdown({"memory": {"tokenyard": runs, "vllm-rs": runs}}, ["tokenyard", "vllm-rs"], 1)
    assert "| Key | Measures | tokenyard | vllm-rs |\n" in printed and "Dynamo" not in printed


@pytest.mark.parametrize("metrics", ["", "\ntokenyard_known_prefixes 0.0"])
def test_a_frontend_must_show_that_it_routes(metrics, tmp_path, monkeypatch):
    monkeypatch.setattr(contestants, "get", lambda *_: metrics)
    with pytest.raises(SystemExit, match="routing was idle"):
        contestants.require_routing(Stack(tmp_path, 1))

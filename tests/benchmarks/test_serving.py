"""The benchmark gives no figure for a reply that is not whole."""

import json

import pytest

from benchmarks.serving import contestants, report
from benchmarks.serving.load import BadReplyError, Reply, Timing, verify, verify_overlap
from benchmarks.serving.model import TICK
from benchmarks.serving.processes import Stack

INDEX = {"one": 0, "two": 1, "three": 2}


def reply(words, reason="length", counted=3, end=b"data: [DONE]\n\n"):
    chunks = [{"choices": [{"delta": {"content": f" {word}"}}]} for word in words.split()]
    chunks.append({"choices": [{"delta": {}, "finish_reason": reason}]})
    chunks.append({"choices": [], "usage": {"completion_tokens": counted}})
    events = [*(f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks), end]
    return Reply(0, [(at, part) for at, event in enumerate(events, 1) for part in (event[:9], event[9:])])


def test_the_wait_in_the_engine_is_not_counted():
    assert verify(reply("three one two"), INDEX, 3) == (1 - 2 * TICK, [1, 1], 1)


@pytest.mark.parametrize(
    "broken",
    [
        reply("one two"),
        reply("one two two"),
        reply("one three two"),
        reply("one two three", reason="stop"),
        reply("one two three", counted=2),
        reply("one two three", end=b""),
    ],
)
def test_a_broken_reply_is_refused(broken):
    with pytest.raises(BadReplyError):
        verify(broken, INDEX, 3)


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

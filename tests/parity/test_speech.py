"""Whisper, beside `vllm serve`. The recording was made with eSpeak NG."""

from pathlib import Path

import openai
import pytest

from scripts.models import download
from tests.support.dialects import joined, without_chance
from tests.support.engines import launch_bridge
from tests.support.vllm_serve import launch_vllm_serve

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive]

AUDIO = (Path(__file__).parent / "ferry.ogg").read_bytes()
FLAGS = ("--max-model-len=448", f"--kv-cache-memory-bytes={2**27}")
CASES = [
    ("transcriptions", AUDIO, {"language": "en"}),
    ("transcriptions", AUDIO, {}),
    ("transcriptions", AUDIO, {"language": "en", "stream": "true", "stream_include_usage": "true"}),
    ("transcriptions", AUDIO, {"response_format": "verbose_json", "timestamp_granularities[]": ["segment"]}),
    ("translations", AUDIO, {"language": "en", "prompt": "Grüße"}),
    ("transcriptions", AUDIO, {"language": "nowhere"}),
    ("transcriptions", b"This is no audio.", {}),
]


def answer(client, route, audio, fields):
    reply = client.post(f"/v1/audio/{route}", data={"model": "m"} | fields, files={"file": ("a.ogg", audio)})
    if not reply.is_success:
        return reply.status_code
    return without_chance(joined(reply.content) if fields.get("stream") else reply.json())


def test_a_spoken_sentence_is_transcribed_as_by_vllm_serve(yard):
    model = download("openai/whisper-tiny")
    oracle = yard.enter_context(launch_vllm_serve(yard.folder, *FLAGS, model=model))
    engine = yard.enter_context(launch_bridge(yard.folder, *FLAGS, model=model, task="transcribe"))
    frontend = yard.frontend(yard.worker(engine.wait_ready()), task="transcribe").wait_for_workers()
    theirs = [answer(oracle.wait_ready().client, *case) for case in CASES]
    assert [answer(frontend.client, *case) for case in CASES] == theirs
    assert theirs[-2:] == [400, 400]
    with openai.OpenAI(base_url=f"{frontend.url}/v1", api_key="none") as client:
        assert "in the morning" in client.audio.transcriptions.create(model="m", file=("a.ogg", AUDIO)).text
    assert frontend.metric("tokenyard_output_tokens_total") > 0

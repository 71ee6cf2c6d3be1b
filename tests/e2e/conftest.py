import os
import sys
from pathlib import Path

import openai
import pytest


@pytest.fixture
def stream(node):
    """The pieces of an answer, as the `openai` client gets them from the Service."""

    def stream(name, model, namespace="default"):
        url = node.url(name, namespace) + "/v1"
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        direct = openai.DefaultHttpxClient(trust_env=False)
        # The retries are for kube-proxy, which may learn of a ready pod a moment after we do.
        with (
            node.network(),
            openai.OpenAI(base_url=url, api_key="-", max_retries=5, http_client=direct) as client,
        ):
            options = {"model": model, "messages": messages, "max_tokens": 12, "temperature": 0}
            chunks = client.chat.completions.create(**options, stream=True)
            return [text for chunk in chunks if (text := chunk.choices[0].delta.content)]

    return stream


@pytest.fixture
def plugin(node):
    """Runs `kubectl tokenyard`."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return lambda *arguments, **options: node.run(
        "kubectl", "tokenyard", *arguments, env=env, check=False, **options
    )

"""Schemathesis makes requests from our OpenAPI document. Some are served, some refused, and none fails."""

from collections import Counter
from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings

pytestmark = pytest.mark.vllm

PROMPTS = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/v1/completions": {"prompt": "Hi"},
    "/inference/v1/generate": {"token_ids": [1, 2], "sampling_params": {"max_tokens": 1}},
}


@pytest.mark.parametrize("path", PROMPTS)
def test_no_request_gets_a_500(bridge_frontend, path):
    import schemathesis

    document = bridge_frontend.client.get("/openapi.json").json()
    operation = schemathesis.openapi.from_dict(document)[path]["POST"]
    statuses, turns = Counter(), count()

    def check(case):
        body = case.body
        if isinstance(body, dict):
            # Random names are all unknown, and long answers only take time.
            body = body | {"model": "m", "max_tokens": 1, "max_completion_tokens": 1, "n": 1}
            if isinstance(body.get("sampling_params"), dict):
                body["sampling_params"] = body["sampling_params"] | {"max_tokens": 1}
            # A random prompt is nearly always refused, before any other field is looked at.
            if next(turns) % 4:
                body |= PROMPTS[path]
            case.body = body
        reply = case.call(base_url=bridge_frontend.url, timeout=300)
        assert reply.status_code < 500 and '"code":500' not in reply.text, reply.text
        statuses[reply.status_code] += 1

    for mode in schemathesis.GenerationMode:
        limits = settings(max_examples=60, suppress_health_check=list(HealthCheck))
        limits(given(operation.as_strategy(generation_mode=mode))(check))()
    assert statuses[200] >= 10 and statuses[400] >= 10, statuses
    assert bridge_frontend.client.get("/health").is_success

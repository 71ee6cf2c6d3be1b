"""Schemathesis makes requests from our OpenAPI document, valid and not. None may be our failure."""

import pytest
from hypothesis import HealthCheck, given, settings

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/inference/v1/generate"])
def test_no_request_gets_a_500(bridge_frontend, path):
    import schemathesis

    document = bridge_frontend.client.get("/openapi.json").json()
    operation = schemathesis.openapi.from_dict(document)[path]["POST"]
    statuses = set()

    def check(case):
        body = case.body
        if isinstance(body, dict):
            # Random names are all unknown, and long answers only take time.
            body = body | {"model": "m", "max_tokens": 1, "max_completion_tokens": 1, "n": 1}
            if isinstance(body.get("sampling_params"), dict):
                body["sampling_params"] = body["sampling_params"] | {"max_tokens": 1}
            if body.get("messages") and len(str(body)) % 2:
                body["messages"] = [{"role": "user", "content": "Hi"}]
            case.body = body
        reply = case.call(base_url=bridge_frontend.url, timeout=300)
        assert reply.status_code < 500 and '"code":500' not in reply.text, reply.text
        statuses.add(reply.status_code)

    for mode in schemathesis.GenerationMode:
        limits = settings(max_examples=60, suppress_health_check=list(HealthCheck))
        limits(given(operation.as_strategy(generation_mode=mode))(check))()
    assert 400 in statuses
    assert bridge_frontend.client.get("/health").is_success

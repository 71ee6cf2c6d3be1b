"""What a request leaves in the log and in its span."""

import json

from tests.support.processes import eventually
from tests.support.scripted import ScriptedWorker
from tests.support.traces import Collector


def line_of(frontend, request_id):
    lines = (json.loads(line) for line in frontend.output().splitlines() if line.startswith("{"))
    return next((line for line in lines if line.get("request_id") == request_id), None)


def test_the_log_line_says_why_a_request_was_slow_or_failed_and_quotes_nothing(mock_frontend):
    def logged(request_id, **body):
        body = {"prompt": "confidential " * 20} | body
        mock_frontend.client.post("/v1/completions", json=body, headers={"X-Request-Id": request_id})
        return eventually(lambda: line_of(mock_frontend, request_id))

    logged("cold")
    warm = logged("warm", stream=True)
    assert (warm["status"], warm["model"], warm["moves"]) == (200, "m", 0)
    assert warm["worker"] == mock_frontend.report().workers[0].name
    assert 0 < warm["cached_tokens"] <= warm["prompt_tokens"] == 260
    assert warm["queue_seconds"] <= warm["first_token_seconds"] <= warm["seconds"]
    assert "error_type" not in warm

    refused = logged("refused", logit_bias={"confidential": 1})
    assert (refused["error_type"], refused["error_field"]) == ("BadRequestError", "logit_bias")
    assert logged("odd", **{"confidential words": [0] * 20_000})["error_field"] is None
    broken = logged("broken", prompt="[mock: fail after=2 code=UNKNOWN message=confidential]", stream=True)
    assert (broken["status"], broken["error_type"]) == (500, "InternalServerError")
    assert "confidential" not in mock_frontend.output()


def test_a_span_follows_opentelemetrys_conventions(yard, mock_worker, link_tls, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    with Collector() as collector:
        options = {"link_tls": link_tls, "otlp_endpoint": collector.url, "served_name": "other"}
        frontend = yard.frontend(mock_worker, **options).wait_for_workers()
        assert frontend.complete("Hi", model="m", max_tokens=3).is_success
        assert frontend.client.get("/nowhere").status_code == 404
        eventually(lambda: len(collector.spans) == 2)
    assert collector.services == {"chat"}
    assert [span.name for span in collector.spans] == ["POST /v1/completions", "GET"]
    served, lost = (
        {entry.key: entry.value.string_value or entry.value.int_value for entry in span.attributes}
        for span in collector.spans
    )
    assert "http.route" not in lost
    expected = {
        "http.request.method": "POST",
        "http.route": "/v1/completions",
        "http.response.status_code": 200,
        "url.path": "/v1/completions",
        "url.scheme": "http",
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "m",
        "gen_ai.response.model": "m",
        "gen_ai.usage.input_tokens": 2,
        "gen_ai.usage.output_tokens": 3,
    }
    assert expected.items() <= served.items()


def test_an_adapters_span_and_log_line_name_the_adapter(yard, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    worker = yard.enter_context(ScriptedWorker(adapters=[{"name": "sql", "id": "sql", "engine_name": "sql"}]))
    with Collector() as collector:
        frontend = yard.frontend(worker, otlp_endpoint=collector.url).wait_for_workers()
        request_id = frontend.complete("Hi", model="sql").raise_for_status().headers["X-Request-Id"]
        (span,) = eventually(lambda: collector.spans)
    named = {entry.key: entry.value.string_value for entry in span.attributes}
    assert named["gen_ai.request.model"] == named["gen_ai.response.model"] == "sql"
    assert eventually(lambda: line_of(frontend, request_id))["model"] == "sql"

"""Which model a request gets, under which names, and what it is told while there is none."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.engines import launch_mock
from tests.support.pools import image_part, picture
from tests.support.processes import eventually
from tests.support.scripted import ScriptedWorker, one_token
from tokenyard_api.stubs import link_pb2 as pb
from tokenyard_api.stubs.link_pb2_grpc import LinkStub
from tokenyard_worker.mock.model import Model


def listed(frontend):
    return {model["id"]: model["max_model_len"] for model in frontend.client.get("/v1/models").json()["data"]}


def test_of_two_templates_every_frontend_gives_new_requests_the_same_one(yard, tmp_path):
    workers = []
    for suffix in ("!", "!!"):
        (folder := tmp_path / suffix).mkdir()
        (folder / "tokenizer.json").write_text(Model().tokenizer_json)
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}" + suffix)
        workers.append(yard.mock_worker("--step-ms=1", model=str(folder)).wait_for())
    frontends = [yard.frontend(*workers), yard.frontend(*reversed(workers))]
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20}
    for frontend in frontends:
        frontend.wait_for_workers()
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda f: f.client.post("/v1/chat/completions", json=body), frontends * 16)
    assert {reply.json()["usage"]["prompt_tokens"] for reply in replies} == {len("Hi!!")}
    assert {frontend.report().fingerprint for frontend in frontends} == {workers[1].report().fingerprint}


def test_a_stream_ends_in_an_error_rather_than_go_on_with_another_model(yard):
    worker = yard.mock_worker("--step-ms=1")
    frontend = yard.frontend(worker, wait_for_worker=8).wait_for_workers()
    with frontend.stream("[mock: hold after=5]", max_tokens=60) as stream:
        worker.engine.kill()
        yard.enter_context(launch_mock(yard.folder, revision="other", listen=worker.engine.address))
        *chunks, error, _ = stream
    assert (error["error"]["code"], len(chunks) <= 5) == (503, True)


def test_a_batch_whose_model_is_replaced_is_embedded_again_whole(yard):
    worker = yard.mock_worker("--step-ms=1", task="embed")
    frontend = yard.frontend(worker, task="embed", wait_for_worker=300).wait_for_workers()
    with ThreadPoolExecutor() as pool:
        pool.submit(frontend.client.post, "/v1/embeddings", json={"input": ["done", "[mock: hold]"]})
        eventually(lambda: worker.engine.activity().running == 1 == frontend.report().running)
        worker.engine.kill()
        flags = ("--step-ms=1", "--prefill-us=100000000")
        new = launch_mock(yard.folder, *flags, task="embed", revision="other", listen=worker.engine.address)
        yard.enter_context(new).wait_ready()
        try:
            eventually(lambda: frontend.report().running == 2, 30)
        finally:
            frontend.kill()


def test_an_engine_refuses_work_that_was_made_for_another_model(mock):
    start = pb.Start(request={"token_ids": {"ids": [1]}})
    with mock.channel() as channel:
        link = LinkStub(channel)
        (step,) = link.Connect(iter([pb.Commands(starts=[start], fingerprint="other")]))
        assert step.outputs[0].error.code == grpc.StatusCode.UNAVAILABLE.value[0]
        for call in (
            link.Embed(pb.EmbedRequest(fingerprint="other")),
            link.Forward(pb.HttpRequest(path="/tokenize", fingerprint="other")),
        ):
            with pytest.raises(grpc.RpcError, match="another model"):
                list(call)


def test_a_worker_whose_card_is_not_of_the_model_that_it_announced_is_not_used(yard):
    worker = yard.enter_context(ScriptedWorker())
    worker.card.fingerprint = "restarted meanwhile"
    frontend = yard.frontend(worker)
    frontend.wait_for_workers(0)
    eventually(lambda: (w := frontend.report().workers) and "changed" in w[0].detail, 20)


def test_images_go_to_the_one_worker_that_takes_them(yard):
    def answer(status):
        return lambda _: [pb.HttpReply(status=status, body=b"{}")]

    old = [yard.enter_context(ScriptedWorker(answer(400))) for _ in range(3)]
    new = yard.enter_context(ScriptedWorker(answer(200), capabilities={"multimodal": True}))
    frontend = yard.frontend(*old, new, multimodal=True).wait_for_workers()
    for color in ("red", "green", "blue") * 4:
        body = {"messages": [{"role": "user", "content": [image_part(picture(color))]}]}
        assert frontend.client.post("/v1/chat/completions", json=body).status_code == 200
    assert all(frontend.complete(str(number)).is_success for number in range(20))
    assert any(worker.started for worker in old)


def test_a_card_that_does_not_decode_is_logged_and_asked_for_again(yard):
    worker = yard.enter_context(ScriptedWorker())
    worker.card.server_settings = b"{"
    frontend = yard.frontend(worker).wait_for_workers(0)
    eventually(lambda: "Cannot use a worker" in frontend.output(), 20)
    worker.card.server_settings = b"{}"
    assert frontend.wait_for_workers().complete("Hi").is_success


@pytest.mark.parametrize("malformed", [b"\xff\xff", pb.Step(streams=[0, 0], tokens=[66]).SerializeToString()])
def test_after_a_malformed_step_the_link_is_made_again(yard, malformed):
    steps = [malformed]
    worker = yard.enter_context(ScriptedWorker(step=lambda start: steps.pop() if steps else one_token(start)))
    frontend = yard.frontend(worker).wait_for_workers()
    reply = frontend.client.post("/v1/completions", json={"prompt": "Hi"}, timeout=20)
    assert reply.json()["choices"][0]["text"] == "A"
    assert "Lost a worker" in frontend.output()


def test_the_engines_own_names_are_listed_and_served_and_no_other(yard):
    adapter = {"name": "sql", "id": "sql", "engine_name": "sql"}
    worker = yard.enter_context(ScriptedWorker(names=["m", "alias"], adapters=[adapter]))
    frontend = yard.frontend(worker, served_name="org/model").wait_for_workers()
    assert list(listed(frontend)) == ["m", "alias", "sql"]
    statuses = [frontend.complete("Hi", model=name).status_code for name in ("alias", "sql", "org/model")]
    assert statuses == [200, 200, 404]
    worker.state.phase = pb.WorkerState.STARTING
    assert list(listed(frontend.wait_for_workers(0))) == ["m", "alias", "sql"]


@pytest.mark.parametrize("frontend_of", ["old", "new"])
def test_the_name_of_a_replaced_model_gets_404_and_the_name_that_is_served(yard, frontend_of):
    old = yard.enter_context(ScriptedWorker(names=["old"], name="old"))
    new = yard.enter_context(ScriptedWorker(names=["new"], fingerprint="g", phase="STARTING"))
    frontend = yard.frontend(old, new, served_name=frontend_of).wait_for_workers(1)
    old.state.phase = pb.WorkerState.DRAINING
    frontend.wait_for_workers(0)
    # A frontend of the old spec learns of the change only from the new worker.
    if frontend_of == "old":
        new.state.phase = pb.WorkerState.READY
        frontend.wait_for_workers(1)
    reply = frontend.complete("Hi", model="old")
    assert (reply.status_code, reply.json()["error"]["message"][-12:]) == (404, "serves: new.")


def asleep(yard, **options):
    return yard.frontend(scales_to_zero=True, wait_for_worker=300, **options).wait_for_workers(0)


def test_at_zero_workers_a_request_that_no_model_could_answer_wakes_none(yard):
    frontend = asleep(yard)
    messages = [{"role": "user", "content": "Hi"}]
    for path, body in (
        ("/v1/chat/completions", {}),
        ("/v1/chat/completions", {"messages": messages, "temperature": "hot"}),
        ("/v1/completions", {"messages": messages}),
        ("/v1/messages", {"max_tokens": 5}),
    ):
        assert frontend.client.post(path, json=body, timeout=20).status_code == 400
    assert not frontend.report().asked


def test_at_zero_workers_the_operators_notice_gives_the_names_and_why_none_will_wake(yard, tmp_path):
    notice = tmp_path / "notice.json"
    notice.write_text(json.dumps({"servedNames": ["m", "alias"], "maxModelLen": 4096}))
    frontend = asleep(yard, notice=str(notice))
    assert listed(frontend) == {"m": 4096, "alias": 4096}
    assert frontend.client.get("/health").status_code == 200
    with ThreadPoolExecutor() as pool:
        held = pool.submit(frontend.complete, "Hi", model="alias")
        eventually(lambda: frontend.report().queued)
        notice.write_text(json.dumps({"servedNames": ["m", "alias"], "reason": "BadEngineFlag"}))
    for reply in (held.result(), frontend.complete("Hi"), frontend.client.get("/health")):
        assert (reply.status_code, "BadEngineFlag" in reply.text) == (503, True)


def test_at_zero_workers_a_request_waits_only_as_long_as_it_was_told_to(yard):
    frontend = yard.frontend(scales_to_zero=True, wait_for_worker=0.2).wait_for_workers(0)
    assert frontend.client.post("/v1/completions", json={"prompt": "Hi"}, timeout=20).status_code == 503

"""The card that the sidecar builds for vllm-rs."""

import json

import pytest

from tokenyard_api.stubs.link_pb2 import ModelCard
from tokenyard_worker.sidecar.vllm_rs.files import ModelFilesError, read_card
from tokenyard_worker.sidecar.vllm_rs.flags import read_flags
from tokenyard_worker.sidecar.vllm_rs.samples import add_samples

FILES = {
    "config.json": {"text_config": {"vocab_size": 99}},
    "tokenizer.json": {},
    "tokenizer_config.json": {
        "bos_token": {"content": "<s>"},
        "add_bos_token": True,
        "chat_template": "{{1}}",
    },
    "generation_config.json": {"temperature": 0.6, "max_new_tokens": 50, "top_k": None, "do_sample": True},
}


def write_model(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def card_of(folder, *words):
    return read_card(str(folder), None, read_flags(words))[0]


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        (["--port", "1", "--port=2"], {"port": 2}),
        (["--scheduling_policy", "priority", "--eager"], {"scheduling_policy": "priority", "eager": True}),
        (
            ["--max-logprobs", "-1", "--no-x", "--", "--revision=1.10"],
            {"max_logprobs": -1, "x": False, "revision": "1.10"},
        ),
        (["--a", '{"b":1}', "--a.c_d", "0.5"], {"a": {"b": 1, "c_d": 0.5}}),
        (["--a.top_p=0.50"], {"a": {"top_p": 0.5}}),
    ],
)
def test_flags_are_read_in_every_spelling(words, flags):
    assert read_flags(words) == flags


def test_the_card_holds_the_models_own_settings(tmp_path):
    card = card_of(write_model(tmp_path))
    assert (card.vocab_size, dict(card.chat_templates)) == (99, {"default": "{{1}}"})
    assert json.loads(card.template_variables) == {"bos_token": "<s>"}
    assert json.loads(card.sampling_defaults) == {"temperature": 0.6, "max_tokens": 50}


def test_flags_override_the_files(tmp_path):
    write_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{2}}")
    assert card_of(tmp_path).chat_templates["default"] == "{{2}}"

    card = card_of(
        tmp_path,
        "--chat-template={{3}}",
        "--generation-config=vllm",
        "--override-generation-config.max_new_tokens=7",
        '--default-chat-template-kwargs={"think": false}',
        "--enable-prompt-tokens-details",
    )
    assert card.chat_templates["default"] == "{{3}}"
    assert json.loads(card.template_variables)["think"] is False
    assert json.loads(card.sampling_defaults) == {"max_tokens": 7}
    assert json.loads(card.server_settings) == {
        "enable_prompt_tokens_details": True,
        "override_max_tokens": 7,
    }


def test_a_hub_model_is_found_by_branch_or_by_pinned_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--org--name"
    for commit in ("aa", "bb"):
        write_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("aa")

    assert read_card("org/name", None, {})[1] == "aa"
    with pytest.raises(ModelFilesError, match="v2"):
        read_card("org/name", "v2", {})
    monkeypatch.setenv("TOKENYARD_COMMIT", "bb")
    assert read_card("org/name", "main", {})[1] == "bb"


def test_a_missing_file_is_named(tmp_path):
    write_model(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ModelFilesError, match=r"tokenizer\.json"):
        card_of(tmp_path)


@pytest.mark.parametrize(("glue", "content_format"), [("\n", "string"), ("", "openai")])
async def test_the_content_format_is_what_the_engine_does_with_parts(glue, content_format):
    async def tokenize(request):
        if "prompt" in request:
            return None
        content = request["messages"][0]["content"]
        return list((content if isinstance(content, str) else glue.join(p["text"] for p in content)).encode())

    await add_samples(card := ModelCard(), tokenize)
    assert (card.content_format, len(card.samples)) == (content_format, 3)

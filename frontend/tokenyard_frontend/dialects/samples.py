"""The frontend's token ids for the requests in a model's card, which has the engine's own ids beside them."""

from tokenyard_frontend.dialects import chat, completions
from tokenyard_frontend.dialects.embeddings import inputs
from tokenyard_frontend.dialects.prompts import chat_prompt, completion_prompts
from tokenyard_frontend.dialects.replies import Json
from tokenyard_frontend.dialects.requests import ChatRequest, CompletionRequest, convert
from tokenyard_frontend.memory import unlimited
from tokenyard_frontend.models.model import Model


def sample_ids(model: Model, body: Json) -> list[int] | None:
    """None if the engine would tokenize such a request anyway."""
    if "input" in body:
        return None if inputs.engine_only(body) else _input_ids(model, body)
    if "messages" in body:
        return None if chat.engine_only(body) else _chat_ids(model, body)
    if completions.engine_only(body):
        return None
    return completion_prompts(model, convert(body, CompletionRequest), unlimited())[0].ids


def _chat_ids(model: Model, body: Json) -> list[int]:
    return chat_prompt(model, convert(body, ChatRequest), unlimited()).ids


def _input_ids(model: Model, body: Json) -> list[int] | None:
    (made,) = inputs.make_inputs(model, convert(body, inputs.EmbeddingRequest), unlimited())
    return None if made.HasField("text") else list(made.token_ids.ids)

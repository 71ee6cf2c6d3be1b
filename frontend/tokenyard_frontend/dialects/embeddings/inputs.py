"""An embedding request's inputs, checked, and in the form in which they go to a worker.

A text is tokenized here, to the ids that vLLM would make, unless the engine tokenizes for the model or
might split this text differently. Nothing else depends on who tokenizes.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenyard_api.connections import MAX_MESSAGE_BYTES
from tokenyard_api.errors import ApiError
from tokenyard_api.stubs.link_pb2 import EmbedInput
from tokenyard_frontend.dialects.embeddings.characters import splits_alike
from tokenyard_frontend.dialects.prompts import prompt_items
from tokenyard_frontend.dialects.requests import INT32_MAX, CacheSalt, Priority, TokenId, convert
from tokenyard_frontend.models.conversation import NeedsEngine
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.models.tokenizer import Side, keep_end

# These send a request to vLLM's own handler. Each has the values that mean "not used".
ENGINE_FIELDS: dict[str, tuple[object, ...]] = {
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "messages": (),
    "mm_processor_kwargs": (None,),
    "normalize": (),
    "padding": (None, "do_not_pad"),
    "task": (None,),
}
_MOST_TEXT_BYTES = MAX_MESSAGE_BYTES - 1024


class EmbeddingRequest(Struct, kw_only=True):
    # A text, token ids, or a list of either.
    input: str | list[str | TokenId | list[TokenId]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1, le=INT32_MAX)] | None = None
    use_activation: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Side | None = None
    priority: Priority = 0
    request_id: str = ""
    cache_salt: CacheSalt | None = None
    # vLLM does nothing with it either.
    user: str | None = None


def read_request(body: dict[str, Any]) -> EmbeddingRequest:
    if body.get("encoding_format") == "bytes_only":
        raise NeedsEngine("encoding_format")
    if _holds_messages(body.get("input")):
        raise NeedsEngine("input", "A conversation as `input`")
    for field in sorted(ENGINE_FIELDS.keys() & body.keys()):
        if body[field] not in ENGINE_FIELDS[field]:
            raise NeedsEngine(field)
    return convert(body, EmbeddingRequest)


def _holds_messages(given: Any) -> bool:
    while isinstance(given, list) and given:
        given = given[0]
    return isinstance(given, dict) and "role" in given


def make_inputs(model: Model, request: EmbeddingRequest) -> list[EmbedInput]:
    items = prompt_items(request.input, "input")
    limit = _truncation(model, request)
    inputs = []
    for index, item in enumerate(items):
        try:
            inputs.append(_make_input(model, request, item, limit))
        except ApiError as error:
            raise naming_input(index, error) from None
    return inputs


def sample_input_ids(model: Model, body: dict[str, Any]) -> list[int]:
    """For comparing with the engine's own ids."""
    (made,) = make_inputs(model, read_request(body))
    if made.HasField("text"):
        raise NeedsEngine("input")
    return list(made.token_ids.ids)


def naming_input(index: int, error: ApiError) -> ApiError:
    return ApiError(error.status, f"input[{index}]: {error.message}", f"input[{index}]")


def _truncation(model: Model, request: EmbeddingRequest) -> int | None:
    limit = request.truncate_prompt_tokens
    if limit is not None and not 0 != limit <= model.max_length:
        problem = (
            f"truncate_prompt_tokens must be from 1 to the model's context of {model.max_length}, or -1."
        )
        raise ApiError(400, problem, "truncate_prompt_tokens")
    return model.max_length if limit == -1 else limit


def _make_input(
    model: Model, request: EmbeddingRequest, item: str | list[int], limit: int | None
) -> EmbedInput:
    if not item:
        raise ApiError(400, "It is empty.")
    made = EmbedInput(dimensions=request.dimensions, cache_salt=request.cache_salt)
    if request.use_activation is not None:
        made.use_activation = request.use_activation
    if isinstance(item, str) and (model.engine_tokenizes or not splits_alike(item)):
        made.text.CopyFrom(_for_engine(request, item, limit))
        return made
    ids = _tokenize(model, request, item, limit) if isinstance(item, str) else item
    if limit:
        ids = keep_end(ids, limit, request.truncation_side or model.settings.truncation_side)
    if not ids:
        raise ApiError(400, "It has no tokens.")
    if len(ids) > model.max_length:
        raise _too_long(model, f"{len(ids)} tokens")
    if isinstance(item, list) and (largest := max(ids)) >= model.vocab_size:
        raise ApiError(400, f"Token id {largest} is out of vocabulary ({model.vocab_size} tokens).")
    made.token_ids.ids.extend(ids)
    return made


def _for_engine(request: EmbeddingRequest, text: str, limit: int | None) -> EmbedInput.Text:
    if len(text.encode()) > _MOST_TEXT_BYTES:
        raise ApiError(413, "It is too large to send to a worker.")
    return EmbedInput.Text(
        text=text,
        add_special_tokens=request.add_special_tokens is not False,
        truncate_prompt_tokens=limit,
        truncation_side=request.truncation_side,
    )


def _tokenize(model: Model, request: EmbeddingRequest, text: str, limit: int | None) -> list[int]:
    tokenizer, side, special = (
        model.tokenizer,
        request.truncation_side,
        request.add_special_tokens is not False,
    )
    most = model.max_length * tokenizer.longest_token
    if len(text) > most and not limit:
        raise _too_long(model, f"{len(text)} characters")
    if side:
        text = text[:most] if side == "right" else text[-most:]
    if model.settings.do_lower_case:
        text = text.lower()
    # vLLM keeps the special tokens only if the request names no side.
    if limit and not side:
        return tokenizer.encode_truncated(text, limit, model.settings.truncation_side, special_tokens=special)
    return tokenizer.encode(text, special_tokens=special)


def _too_long(model: Model, size: str) -> ApiError:
    # Clients such as LiteLLM recognise this error by these words.
    known = f"This model's maximum context length is {model.max_length} tokens."
    return ApiError(400, f"{known} The input has {size}. Shorten it, or set `truncate_prompt_tokens`.")

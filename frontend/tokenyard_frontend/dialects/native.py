"""`/inference/v1/generate`: token ids in and out, with vLLM's own sampling parameters as JSON."""

from typing import Any

import msgspec

from tokenyard_api.stubs.link_pb2 import Start
from tokenyard_frontend.dialects import logprobs, sampling
from tokenyard_frontend.dialects.choice import Choice, Piece
from tokenyard_frontend.dialects.generated import GeneratedReply, Json
from tokenyard_frontend.dialects.prompts import Prompt, check_prompt
from tokenyard_frontend.dialects.replies import Events
from tokenyard_frontend.dialects.requests import GenerationRequest, TokenId, convert
from tokenyard_frontend.models.conversation import NeedsEngine
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.request import Request

# Their effect is on text or on the reply's form, which the link does not carry.
_ENGINE_PARAMETERS = (
    "stop",
    "repetition_detection",
    "prompt_logprob_token_ids",
    "prompt_logprob_start",
    "logprob_token_ids",
    "routed_experts_prompt_start",
)


class NativeRequest(GenerationRequest, kw_only=True):
    token_ids: list[TokenId]
    sampling_params: dict[str, Any]


class NativeReply(GeneratedReply):
    id_prefix = "generate-tokens-"

    def __init__(self, given: Request, events: Events, model: Model) -> None:
        if others := given.body.keys() - NativeRequest.__struct_fields__:
            raise NeedsEngine(min(others))
        request = convert(given.body, NativeRequest)
        super().__init__(given, events, model, request)
        parameters = request.sampling_params
        for name in _ENGINE_PARAMETERS:
            if parameters.get(name):
                raise NeedsEngine(f"sampling_params.{name}")
        if parameters.get("n", 1) != 1:
            raise NeedsEngine("sampling_params.n")
        if parameters.get("max_tokens", 1) is None:
            parameters = {name: value for name, value in parameters.items() if name != "max_tokens"}
        check_prompt(model, request.token_ids, from_client=True)
        self._scored = parameters.get("logprobs") is not None

        plan = Start(final_only=not request.stream, native_sampling=msgspec.json.encode(parameters))
        # On this route vLLM does not use the model's sampling defaults.
        typed = plan.request
        typed.temperature = typed.sampling.top_p = typed.decoding.repetition_penalty = 1.0
        typed.sampling.top_k, typed.sampling.min_p = 0, 0.0
        budget = sampling.token_budget(model, None, len(request.token_ids))
        self.add_prompt(self.template(plan), Prompt(request.token_ids), budget, [None])

    def head(self, *, chunk: bool) -> Json:
        head = {"request_id": self.id, "output_mode": "tokens"}
        if chunk:
            return head
        scored = logprobs.for_prompt(self.choices[0].prompt_logprobs)
        return head | {"model": self.model.names[0], "created": self.created, "prompt_logprobs": scored}

    def in_chunk(self, choice: Choice, piece: Piece) -> Json:
        return self.in_whole(choice, piece)

    def in_whole(self, choice: Choice, piece: Piece) -> Json:
        return {
            "index": choice.index,
            "token_ids": piece.token_ids,
            "logprobs": logprobs.for_native(piece.logprobs) if self._scored else None,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
            "weight_versions": choice.weight_versions,
        }

"""What chat and completion replies share."""

from abc import ABC

from tokenyard_api.errors import ApiError
from tokenyard_api.stubs.link_pb2 import Start
from tokenyard_frontend.dialects import logprobs, sampling
from tokenyard_frontend.dialects.prompts import Prompt
from tokenyard_frontend.dialects.reply import Json, Reply
from tokenyard_frontend.dialects.requests import TextRequest
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.models.text import TextStream
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.server.call import Call


class TextReply(Reply, ABC):
    def __init__(
        self, call: Call, dispatcher: Dispatcher, model: Model, request: TextRequest, n: int
    ) -> None:
        super().__init__(call, dispatcher, model, request)
        self._text_request, self._n = request, n
        self.stops = sampling.stop_strings(model, request)
        self.typed = sampling.typed_request(model, request, n)
        as_ids = request.return_tokens_as_token_ids
        self.name_token = logprobs.namer(
            model.settings.return_tokens_as_token_ids if as_ids is None else as_ids
        )

    def openai_head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model.names[0]}

    def plan(self, budget: int) -> Start:
        request = self._text_request
        if request.min_tokens > budget:
            problem = (
                f"min_tokens={request.min_tokens} is more than the {budget} tokens that may be generated."
            )
            raise ApiError(400, problem, "min_tokens")
        plan = Start(request=self.typed, final_only=not request.stream)
        plan.request.stopping.max_new_tokens = budget
        plan.request.stopping.min_new_tokens = request.min_tokens
        return plan

    def add_text_prompt(self, prompt: Prompt, budget: int) -> None:
        request, plan = self._text_request, self.plan(budget)
        # The frontend can only see a stop string in time if it gets the tokens as they come.
        plan.final_only = plan.final_only and not self.stops
        texts = [
            TextStream(
                self.model.tokenizer,
                prompt.tail,
                skip_special_tokens=self.typed.response.skip_special_tokens,
                stops=self.stops,
                keep_stop=request.include_stop_str_in_output,
                min_tokens=request.min_tokens,
            )
            for _ in range(self._n)
        ]
        self.add_prompt(prompt, plan, texts)
        self.text_only = not (self.typed.response.output_logprobs or request.return_token_ids)

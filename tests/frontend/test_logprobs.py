import pytest

from tests.frontend.test_text import load
from tokenyard_api.stubs.inference_pb2 import CandidateTokens, SequenceOutput
from tokenyard_frontend.openai.logprobs import positions


@pytest.mark.parametrize(
    ("asked", "tokens"),
    [
        ({"top_n": 0}, [7]),
        ({"top_n": 1}, [7]),
        ({"top_n": 2}, [7, 8]),
        ({"token_ids": {"ids": [7, 8, 9]}}, [7, 8, 9]),
        ({"all": True}, [7, 8, 9, 0]),
    ],
)
def test_candidates_that_another_request_in_the_batch_asked_for_are_left_out(asked, tokens):
    row = {"tokens": [{"id": token, "logprob": -1.0} for token in (7, 8, 9, 0)]}
    given = SequenceOutput(logprobs=[-1.0], ranks=[1], candidate_tokens=[row])
    (position,) = positions(load("byte-level").tokenizer, [7], 0, given, CandidateTokens(**asked))
    assert [score.token for score in position] == tokens

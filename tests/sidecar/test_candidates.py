import pytest

from tokenyard_api.stubs.inference_pb2 import GenerateResponse, ResponseOptions
from tokenyard_worker.sidecar.vllm_rs.translation import drop_unasked_candidates


@pytest.mark.parametrize(("part", "option"), [("outputs", "output"), ("prompt_info", "prompt")])
@pytest.mark.parametrize(
    ("asked", "tokens"),
    [
        ({"top_n": 0}, []),
        ({"top_n": 2}, [7, 8]),
        ({"token_ids": {"ids": [7, 8, 9]}}, [7, 8, 9]),
        ({"all": True}, [7, 8, 9, 0]),
    ],
)
def test_candidates_that_another_request_in_the_batch_asked_for_are_left_out(part, option, asked, tokens):
    row = {"tokens": [{"id": token} for token in (7, 8, 9, 0)]}
    reply = GenerateResponse(**{part: {"candidate_tokens": [row, row]}})
    drop_unasked_candidates(reply, ResponseOptions(**{f"{option}_candidates": asked}))
    assert [[t.id for t in position.tokens] for position in getattr(reply, part).candidate_tokens] == [
        tokens
    ] * 2

"""Requests that every engine server's model can take."""

from google.protobuf.json_format import ParseDict

from tokenyard_api.stubs.inference_pb2 import GenerateRequest

PROMPT = [84, 104, 101, 32, 115, 107, 121]
TIMEOUT = 300
# Cut to what the context holds, which still takes each server many seconds.
ENDLESS = 100_000


def request(tokens=4, **fields):
    """Greedy, for exactly `tokens` tokens. `fields` are laid over that, message by message."""
    base = {
        "token_ids": {"ids": PROMPT},
        "temperature": 0,
        "stopping": {"max_new_tokens": tokens, "ignore_eos": True},
        "response": {"output_token_ids": True},
    }
    for name, value in fields.items():
        base[name] = base.get(name, {}) | value if isinstance(value, dict) else value
    return ParseDict({name: value for name, value in base.items() if value is not None}, GenerateRequest())


def only(token):
    """The `decoding` that makes the model repeat one token."""
    return {"allowed_token_ids": [token]}

"""Asking for embeddings, and reading them."""

from array import array
from base64 import b64decode


def embed(server, given, **body):
    return server.client.post("/v1/embeddings", json={"input": given, **body})


def vectors(reply):
    assert reply.status_code == 200, reply.text
    data = reply.json()["data"]
    assert [entry["index"] for entry in data] == list(range(len(data)))
    found = (entry["embedding"] for entry in data)
    return [each if isinstance(each, list) else array("f", b64decode(each)).tolist() for each in found]


def refusal(reply):
    error = reply.json()["error"]
    return reply.status_code, error["param"], error["message"]

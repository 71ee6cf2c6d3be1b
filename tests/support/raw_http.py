"""Requests as bytes on a socket, for what an HTTP client would not send or would not leave unread."""

import http.client
import json
import socket


def head(length=None, *headers, path="/v1/completions"):
    lines = [f"POST {path} HTTP/1.1", "Host: x", "Content-Type: application/json", *headers]
    if length is not None:
        lines.append(f"Content-Length: {length}")
    return "\r\n".join([*lines, "", ""]).encode()


def request(body, path="/v1/completions"):
    content = json.dumps(body).encode()
    return head(len(content), path=path) + content


def connect(frontend, sent=b"", window=None, timeout=60):
    """With a small `window`, the kernel takes little of a reply that is not read."""
    connection = socket.socket()
    connection.settimeout(timeout)
    if window:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
    connection.connect(("127.0.0.1", frontend.options.port))
    connection.sendall(sent)
    return connection


def response(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def error_of(connection):
    reply = response(connection)
    error = json.load(reply)["error"]
    assert error["code"] == reply.status
    return error

"""Requests on a plain socket, whose replies nobody reads."""

import json
import socket


def send_head(connections, frontend, body, path="/v1/completions"):
    """Returns a function that sends the body. The connection ends with the `ExitStack`."""
    content = json.dumps(body).encode()
    connection = connections.enter_context(socket.create_connection(("127.0.0.1", frontend.options.port)))
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode())
    return lambda: connection.sendall(content)


def send(connections, frontend, body, path="/v1/completions"):
    send_head(connections, frontend, body, path)()

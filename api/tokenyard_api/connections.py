"""The one policy for every gRPC connection: sizes, keep-alive, reconnecting and TLS."""

from pathlib import Path
from typing import NamedTuple, Self

import grpc

from tokenyard_api.options import LINK_TLS_FILES, LINK_TLS_NAME

MAX_MESSAGE_BYTES = 64 * 2**20
# Seconds for one attempt at a call that does not generate.
ATTEMPT_TIMEOUT = 10.0

_SHARED_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
)
CLIENT_OPTIONS = (
    *_SHARED_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Each channel is a connection of its own, so that a pool really spreads its calls.
    ("grpc.use_local_subchannel_pool", 1),
    # A proxy in the environment is for the model hub.
    ("grpc.enable_http_proxy", 0),
    # gRPC's own retries would keep a copy of all that a long-lived call sends.
    ("grpc.enable_retries", 0),
)
SERVER_OPTIONS = (
    *_SHARED_OPTIONS,
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.so_reuseport", 0),
)


class LinkIdentity(NamedTuple):
    authorities: bytes
    certificate: bytes
    key: bytes

    @classmethod
    def read(cls, folder: str) -> Self:
        return cls(*(Path(folder, name).read_bytes() for name in LINK_TLS_FILES))


def open_channel(address: str, link_tls: str | None = None) -> grpc.aio.Channel:
    """The certificate is read now, so a new channel takes up a replaced one."""
    if link_tls is None:
        return grpc.aio.insecure_channel(address, CLIENT_OPTIONS)
    identity = LinkIdentity.read(link_tls)
    credentials = grpc.ssl_channel_credentials(identity.authorities, identity.key, identity.certificate)
    options = (*CLIENT_OPTIONS, ("grpc.ssl_target_name_override", LINK_TLS_NAME))
    return grpc.aio.secure_channel(address, credentials, options)

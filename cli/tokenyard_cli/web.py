"""The CLI's HTTP client."""

import ssl

import httpx


def client(url: str, timeout: float | None = None) -> httpx.Client:
    """For the host of `url`. It trusts the authorities that the system does."""
    # A proxy in the environment is for the model hub, and cannot reach this machine's loopback.
    is_remote = httpx.URL(url).host not in ("127.0.0.1", "::1", "localhost")
    return httpx.Client(
        trust_env=is_remote, verify=ssl.create_default_context(), timeout=timeout, follow_redirects=True
    )

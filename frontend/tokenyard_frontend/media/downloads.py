"""Fetches the images of one request. No worker fetches anything, so this is the only way out."""

import asyncio
from collections.abc import Collection, Iterable

import aiohttp
from yarl import URL

from tokenyard_api.errors import ApiError
from tokenyard_api.options import FrontendOptions

_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_AT_ONCE = 8


def too_large(options: FrontendOptions) -> ApiError:
    return ApiError(400, f"An image is larger than {options.image_size} bytes (frontend.limits.imageSize).")


def too_large_together(options: FrontendOptions) -> ApiError:
    problem = f"With its images in base64, the request is larger than {options.body_size} bytes"
    return ApiError(400, f"{problem} (frontend.limits.bodySize).")


def allowed(url: URL, hosts: Iterable[str]) -> URL:
    """Hosts are compared as they are written, at any port. `*.example.com` leaves out `example.com`."""
    if url.scheme not in ("http", "https") or not (host := (url.raw_host or "").rstrip(".")):
        raise ApiError(400, "An image's URL must begin with data:, http:// or https://.")
    for entry in (entry.lower().rstrip(".") for entry in hosts):
        if host.endswith(entry[1:]) if entry.startswith("*.") else host == entry:
            return url
    raise ApiError(400, f"Images cannot come from {host[:253]}: it is not in `mediaHosts`.")


async def download(urls: Collection[str], options: FrontendOptions) -> dict[str, bytes]:
    if not urls:
        return {}
    connector = aiohttp.TCPConnector(limit=_AT_ONCE)
    async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
        downloader = _Downloader(session, options)
        try:
            async with asyncio.timeout(options.image_timeout), asyncio.TaskGroup() as group:
                tasks = {url: group.create_task(downloader.get(url)) for url in urls}
        except TimeoutError:
            problem = f"The images did not arrive within {options.image_timeout:g} seconds"
            raise ApiError(400, f"{problem} (frontend.limits.imageTimeout).") from None
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return {url: task.result() for url, task in tasks.items()}


class _Downloader:
    def __init__(self, session: aiohttp.ClientSession, options: FrontendOptions) -> None:
        self._session, self._options = session, options
        self._received = 0

    async def get(self, url: str) -> bytes:
        try:
            return await self._follow(URL(url))
        except ValueError:
            raise ApiError(400, "An image's URL is malformed.") from None
        except aiohttp.ClientError as error:
            cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
            raise ApiError(400, f"An image could not be fetched: {cause}") from None

    async def _follow(self, url: URL) -> bytes:
        for _ in range(_MOST_REDIRECTS + 1):
            request = self._session.get(allowed(url, self._options.media_host), allow_redirects=False)
            async with request as response:
                if response.status == 200:
                    return await self._read(response)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise ApiError(400, f"{url.host} answered {response.status} for an image.")
                url = url.join(URL(response.headers["Location"]))
        raise ApiError(400, f"An image's URL redirects more than {_MOST_REDIRECTS} times.")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        data = bytearray()
        async for piece in response.content.iter_any():
            data += piece
            self._received += len(piece)
            if len(data) > self._options.image_size:
                raise too_large(self._options)
            if self._received > self._options.body_size:
                raise too_large_together(self._options)
        return bytes(data)

"""Downloads images for untrusted clients, and blocks access to private addresses (SSRF)."""

import asyncio
import functools
import ipaddress
import socket
import ssl
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

import httpx

from graft.errors import brief
from graft.images.limits import ImageError, ImageLimits, host_key

Resolver = Callable[[str], Awaitable[list[str]]]

_MAX_REDIRECTS = 5
_HEADERS = {"User-Agent": "graft", "Accept": "image/*, */*;q=0.1", "Accept-Encoding": "identity"}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_IPV6 = ipaddress.ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS = ipaddress.ip_network("192.0.0.0/24")  # older Pythons call it global
# DNS look-ups cannot be cancelled, so they get their own pool, where a hang blocks no other work.
_LOOKUPS = ThreadPoolExecutor(16, "graft-dns")


def is_public(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return is_public(ipaddress.IPv4Address(address.packed[-4:]))
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(inner)
        return address in _GLOBAL_IPV6 and address.is_global
    return address.is_global and not address.is_multicast and address not in _PROTOCOL_ASSIGNMENTS


async def _resolve(host: str) -> list[str]:
    look_up = functools.partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    found = await asyncio.get_running_loop().run_in_executor(_LOOKUPS, look_up)
    return [str(address[0]) for *_, address in found]


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


class Fetcher:
    def __init__(
        self,
        limits: ImageLimits,
        resolve: Resolver = _resolve,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._limits = limits
        self._resolve = resolve
        self._transport = transport

    async def fetch(self, url: str) -> bytes:
        """The time limit covers look-ups, redirects and the whole body."""
        seconds = self._limits.fetch_seconds
        try:
            return await asyncio.wait_for(self._follow(httpx.URL(url)), seconds)
        except asyncio.TimeoutError as error:
            raise ImageError(
                f"{brief(url)} did not arrive within {seconds:g} s. Send it as a data: URL, or "
                "raise --image-fetch-timeout."
            ) from error
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            cause = brief(str(error) or type(error).__name__)
            raise ImageError(f"{brief(url)} cannot be fetched: {cause}. Check the URL.") from error

    async def _follow(self, url: httpx.URL) -> bytes:
        for _ in range(1 + _MAX_REDIRECTS):
            answer = await self._visit(url)
            if isinstance(answer, bytes):
                return answer
            if not self._limits.follows_redirects:
                raise ImageError(
                    "is redirected. Send the final URL, or unset VLLM_MEDIA_URL_ALLOW_REDIRECTS."
                )
            url = answer
        raise ImageError(f"is redirected more than {_MAX_REDIRECTS} times. Send the final URL.")

    async def _visit(self, url: httpx.URL) -> bytes | httpx.URL:
        """The body, or where the URL redirects to."""
        *others, last = await self._checked_targets(url)
        for target in others:
            try:
                return await self._get(url, target, self._limits.fetch_seconds / 4)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
        return await self._get(url, last, None)

    async def _checked_targets(self, url: httpx.URL) -> list[httpx.URL]:
        """The URL with its host replaced by each checked address, which prevents DNS rebinding."""
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >> 16:
            raise ImageError(f"leads to {brief(str(url))}, which is no http: or https: URL.")
        host, domains = url.raw_host.decode(), self._limits.domains
        if domains and domains.isdisjoint([host_key(host), host_key(url.host)]):
            raise ImageError(f"leads to {brief(host)}, which is not in --allowed-media-domains.")
        if self._limits.allows_private_addresses:
            return [url]
        addresses = list(dict.fromkeys(await self._resolve(host)))
        if not all(is_public(ipaddress.ip_address(address)) for address in addresses):
            raise ImageError(
                f"leads to {brief(host)}, whose address is not public. Send the image as a data: "
                "URL, or start the server with --allow-private-media-addresses."
            )
        return [url.copy_with(host=address) for address in addresses]

    async def _get(
        self, url: httpx.URL, target: httpx.URL, connect_seconds: float | None
    ) -> bytes | httpx.URL:
        client = httpx.AsyncClient(
            transport=self._transport,
            verify=_tls_context(),
            timeout=httpx.Timeout(None, connect=connect_seconds),
            # A proxy would resolve the host itself and bypass the address check.
            trust_env=self._limits.allows_private_addresses,
            headers=_HEADERS | {"Host": url.netloc.decode()},
        )
        # Verify the TLS certificate against the host name, not the IP address.
        name = {} if target is url else {"sni_hostname": url.raw_host.decode()}
        async with client, client.stream("GET", target, extensions=name) as response:
            if response.has_redirect_location:
                return url.join(response.headers["location"])
            return await self._body(response)

    async def _body(self, response: httpx.Response) -> bytes:
        if response.status_code != httpx.codes.OK:
            raise ImageError(f"was answered with HTTP {response.status_code}. Check the URL.")
        # Refuse compression: a small body could expand beyond the size limit.
        if (coding := response.headers.get("content-encoding", "identity")) != "identity":
            raise ImageError(f"came compressed as {brief(coding)}. Send it as a data: URL.")
        self._limits.check_bytes(int(response.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in response.aiter_bytes():
            body += chunk
            self._limits.check_bytes(len(body))
        return bytes(body)

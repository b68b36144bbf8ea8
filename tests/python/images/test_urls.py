"""Every connection here goes to a stub transport, or to a server that the test itself started."""

import asyncio
import base64
import contextlib
import http.server
import os
import ssl
import threading
from urllib.parse import quote

import httpx
import pytest
import trustme

from graft.args.engine import EngineArgs
from graft.errors import OptionError
from graft.images import fetch
from graft.images.limits import ImageError, ImageLimits
from graft.images.local import read_url

BODY = bytes(range(256))
DIGITS = base64.b64encode(BODY).decode()
PUBLIC = "93.184.215.14"


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{DIGITS}",
        f"DATA:;charset=x;BASE64,{DIGITS.rstrip('=')}",
        f"data:image/jpg;base64,{base64.encodebytes(BODY).decode()}".replace("\n", "\r\n"),
        f"data:image/webp;base64,{base64.urlsafe_b64encode(BODY).decode()}",
        f"data:application/octet-stream;base64,{quote(DIGITS, safe='')}",
    ],
    ids=range(5),
)
def test_a_data_url_as_clients_write_it(url):
    assert read_url(url, ImageLimits(max_bytes=256)) == BODY


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64,b'AAAA'", "not base64"),
        ("data:image/png;base64,\ud800", "not base64"),
        ("data:image/png,AAAA", "not base64"),
        ("data:image/png;base64," + "A" * 1000, "--max-image-bytes"),
        ("data:video/mp4;base64,AAAA", "video"),
        ("data:audio/wav;base64,AAAA", "audio"),
        ("photo.png", "must be a data:"),
        ("file:///photo.png", "--allowed-local-media-path"),
    ],
    ids=range(8),
)
def test_a_refused_url(url, words):
    with pytest.raises(ImageError, match=words):
        read_url(url, ImageLimits(max_bytes=256))


def test_files_come_only_from_the_allowed_folder(tmp_path):
    for name in ("allowed/a b.png", "allowed-too/secret.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(BODY)
    (tmp_path / "link").symlink_to("allowed")
    (tmp_path / "allowed/inside").symlink_to("a b.png")
    (tmp_path / "allowed/outside").symlink_to("../allowed-too")
    (tmp_path / "allowed/loop").symlink_to("loop")
    os.mkfifo(tmp_path / "allowed/pipe")
    limits = EngineArgs("m", allowed_local_media_path=tmp_path / "link").image_limits()
    for path in ("allowed/a%20b.png", "link/a b.png", "allowed/inside", "link/../allowed/inside"):
        assert read_url(f"file://{tmp_path}/{path}", limits) == BODY
    assert read_url(f"file://localhost{tmp_path}/allowed/inside", limits) == BODY
    for path, words in {
        "allowed-too/secret.png": "outside the folder",
        "allowed-too/absent.png": "outside the folder",
        "allowed/%2e%2e/allowed-too/secret.png": "outside the folder",
        "allowed/outside/secret.png": "outside the folder",
        "allowed/loop/../outside/secret.png": "outside the folder",
        "allowed/absent.png": "No such file",
        "allowed/%00": "not a valid path",
        "allowed/pipe": "not a regular file",
        "allowed": "directory",
    }.items():
        with pytest.raises(ImageError, match=words):
            read_url(f"file://{tmp_path}/{path}", limits)


class Web:
    """A stub resolver and transport. Each look-up of a name takes its next list of addresses."""

    def __init__(self, answer=None, **addresses):
        self.answer = answer or (lambda _: httpx.Response(200, content=BODY))
        self.addresses = addresses
        self.requests = []

    async def resolve(self, host):
        await asyncio.sleep(3600 if host == "slow" else 0)
        if host == "unknown":
            raise OSError("Name or service not known")
        return self.addresses[host].pop(0) if host in self.addresses else [PUBLIC]

    def handle(self, request):
        self.requests.append(request)
        return self.answer(request)

    def get(self, url, **limits):
        transport = httpx.MockTransport(self.handle)
        return asyncio.run(fetch.Fetcher(ImageLimits(**limits), self.resolve, transport).fetch(url))


def redirect(location):
    return lambda request: (
        httpx.Response(200, content=BODY)
        if request.url.path == "/end"
        else httpx.Response(302, headers={"location": location})
    )


def test_vllms_variables_set_limits(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", "3")
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "500")
    monkeypatch.setenv("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    limits = EngineArgs("m").image_limits()
    assert (limits.max_bytes, limits.max_pixels) == (3 * 2**20, 500)
    assert EngineArgs("m", max_image_pixels=9).image_limits().max_pixels == 9
    web = Web(redirect("/end"))
    with pytest.raises(ImageError, match="VLLM_MEDIA_URL_ALLOW_REDIRECTS"):
        web.get("http://outer/", **vars(limits))
    assert len(web.requests) == 1
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "many")
    with pytest.raises(OptionError, match="VLLM_MAX_IMAGE_PIXELS"):
        EngineArgs("m").image_limits()


@pytest.mark.parametrize(
    "address",
    """127.0.0.2 10.1.2.3 172.16.0.9 192.168.1.9 169.254.7.7 100.64.0.9 0.0.0.0 192.0.0.99 224.0.0.9
    255.255.255.255 ::1 :: fe80::9%lo fc00::9 fec0::9 ff0e::9 ::ffff:10.1.2.3 ::10.1.2.3
    64:ff9b::10.1.2.3 2002:a01:203:: 2001::9""".split(),  # noqa: SIM905
)
def test_an_address_that_is_not_public_is_never_tried(address):
    for url, num_requests in (("http://inner/end", 0), ("http://outer/", 1)):
        web = Web(redirect("http://inner/end"), inner=[[PUBLIC, address]])
        with pytest.raises(ImageError, match=r"'inner', whose address is not public"):
            web.get(url)
        assert len(web.requests) == num_requests


@pytest.mark.parametrize("address", [PUBLIC, "2606:2800::1", f"64:ff9b::{PUBLIC}"])
def test_the_checked_address_is_the_one_connected_to(address):
    web = Web(site=[[address], ["10.1.2.3"]])
    assert web.get("https://site:8443/a.png?b=c") == BODY
    (request,) = web.requests
    assert (request.url.host, request.url.raw_path) == (address, b"/a.png?b=c")
    assert (request.headers["host"], request.extensions["sni_hostname"]) == ("site:8443", "site")


def test_the_next_address_is_tried_when_one_is_down():
    def answer(request):
        if request.url.host != PUBLIC:
            raise httpx.ConnectError("unreachable")
        return httpx.Response(200, content=BODY)

    assert Web(answer, site=[["2606:2800::1", PUBLIC]]).get("http://site/") == BODY


def test_domains_hold_after_redirects():
    domains = EngineArgs("m", allowed_media_domains=["Site.org"]).image_limits().domains
    assert Web(redirect("/end")).get("http://SITE.org./", domains=domains) == BODY
    for url in ("http://a.site.org/end", "http://site.org@other.org/end", "http://site.org/"):
        with pytest.raises(ImageError, match="--allowed-media-domains"):
            Web(redirect("//other.org/end")).get(url, domains=domains)


async def endless(pause):
    while True:
        await asyncio.sleep(pause)
        yield b"x"


def respond(status=200, headers=None, pause=0):
    return lambda _: httpx.Response(status, headers=headers, content=endless(pause))


@pytest.mark.parametrize(
    ("url", "answer", "words"),
    [
        ("http://site/", respond(404), "HTTP 404"),
        ("http://site/", respond(), "--max-image-bytes"),
        ("http://site/", respond(200, {"content-length": "301"}, 3600), "--max-image-bytes"),
        ("http://site/", respond(200, {"content-encoding": "gzip"}), "compressed"),
        ("http://site/", redirect("/"), "redirected more than"),
        ("http://site/", redirect("file:///a.png"), "no http"),
        ("http://site/", redirect("http://a:b/"), "cannot be fetched"),
        ("http://unknown/", None, "not known"),
        ("http://site:99999/", None, "no http"),
        ("http:///a.png", None, "no http"),
        ("http://site/\n\ud800", None, "cannot be fetched"),
    ],
    ids=range(11),
)
def test_a_failed_fetch_gives_the_cause(url, answer, words):
    with pytest.raises(ImageError, match=words):
        Web(answer).get(url, max_bytes=300)


@pytest.mark.parametrize("host", ["slow", "site"])
def test_the_time_limit_covers_the_look_up_and_a_dripping_body(host):
    with pytest.raises(ImageError, match="--image-fetch-timeout"):
        Web(respond(pause=0.01)).get(f"http://{host}/", fetch_seconds=0.05)


@contextlib.contextmanager
def own_server(tls=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(BODY)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_a_flag_lets_urls_reach_this_machine(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with own_server() as port:
        for host in ("127.0.0.1", "2130706433", "0x7f.1"):
            with pytest.raises(ImageError, match="--allow-private-media-addresses"):
                asyncio.run(fetch.Fetcher(ImageLimits()).fetch(f"http://{host}:{port}/"))
        fetcher = fetch.Fetcher(ImageLimits(allows_private_addresses=True))
        assert asyncio.run(fetcher.fetch(f"http://127.0.0.1:{port}/")) == BODY


def test_a_certificate_is_checked_against_the_name(monkeypatch):
    authority = trustme.CA()
    served, trusted = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("right.invalid").configure_cert(served)
    authority.configure_trust(trusted)
    monkeypatch.setattr(fetch, "_tls_context", lambda: trusted)
    monkeypatch.setattr(fetch, "is_public", lambda _: True)
    fetcher = fetch.Fetcher(ImageLimits(), lambda _: asyncio.sleep(0, ["127.0.0.1"]))
    with own_server(served) as port:
        assert asyncio.run(fetcher.fetch(f"https://right.invalid:{port}/")) == BODY
        with pytest.raises(ImageError, match="certificate"):
            asyncio.run(fetcher.fetch(f"https://wrong.invalid:{port}/"))


def test_limits_in_vllms_spellings(monkeypatch):
    monkeypatch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "3")
    args = EngineArgs(
        "m",
        limit_mm_per_prompt={"image": {"count": 2, "width": 512}, "video": 0},
        media_io_kwargs={"image": {"rgba_background_color": (0, 1, 2)}, "video": {"fps": 1}},
    )
    expected = ImageLimits(max_count=2, fetch_seconds=3, background=(0, 1, 2))
    assert args.image_limits() == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("limit_mm_per_prompt", {"images": 1}),
        ("limit_mm_per_prompt", {"image": -1}),
        ("media_io_kwargs", {"image": {"rgba_background_color": [0, 0, 256]}}),
        ("media_io_kwargs", {"image": {"image_mode": "L"}}),
        ("image_fetch_timeout", 0.0),
        ("allowed_local_media_path", "no/such/folder"),
    ],
)
def test_a_bad_limit_is_refused(name, value):
    with pytest.raises(OptionError, match=name):
        EngineArgs("m", **{name: value}).image_limits()

"""Judges each HTTP request in its client, since HTTPS hides the method from the C library.

A read may connect. Anything else gets a harmless reply, and never leaves the process. urllib, urllib3, requests and
boto all go through http.client; httpx and aiohttp have their own ways.
"""

import contextlib
import contextvars
import functools
import io
import re
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import urlsplit

from .._native import guard
from .._patching.imports import when_imported
from .._patching.patches import Patches

# The Hub's query for files' details, and the token without which a cloud machine cannot learn its own credentials.
_READ_ONLY_PATHS = re.compile(r"/api/(models|datasets|spaces|buckets)/.+/paths-info(/[^/]+)?|/latest/api/token")
_S3_REPLY = b'<Result><UploadId>held-back</UploadId><ETag>"held-back"</ETag></Result>'

_is_reading = contextvars.ContextVar("is_reading", default=False)


def _is_read(method: str, url: object) -> bool:
    return method.upper() in ("GET", "HEAD") or _READ_ONLY_PATHS.fullmatch(urlsplit(str(url)).path) is not None


def _is_own_server(host: str, port: int | None) -> bool:
    """One that the script or its children started on this machine."""
    return host in ("localhost", "127.0.0.1", "0.0.0.0", "::1") and port is not None and guard.is_own_port(port)


def _may_go(method: str, url: object, host: str, port: int | None, headers: Mapping[str, Any]) -> bool:
    """Notes what may not. The path is left out of the note, since a webhook's is its secret."""
    if _is_own_server(host, port):
        return True
    if any(name.lower() == "upgrade" for name in headers):  # a WebSocket begins as a GET
        guard.note_held_back(f"a WebSocket to {host}")
        raise PermissionError(
            f"steptime refused a WebSocket to {host}, which may not be a read; --allow-network allows it"
        )
    if not (is_read := _is_read(method, url)):
        guard.note_held_back(f"{method.upper()} to {host}")
    return is_read


def _reply(is_for_s3: bool = False) -> bytes:
    kind, body = ("xml", _S3_REPLY) if is_for_s3 else ("json", b"{}")
    head = f'Content-Type: application/{kind}\r\nContent-Length: {len(body)}\r\nETag: "held-back"\r\nConnection: close'
    return f"HTTP/1.1 200 OK\r\n{head}\r\n\r\n".encode() + body


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    token = _is_reading.set(True)
    try:
        yield
    finally:
        _is_reading.reset(token)


def _is_opening_http_connection() -> bool:
    """http.client may connect before it knows the method; each request on that connection is judged later."""
    connection_type = getattr(sys.modules.get("http.client"), "HTTPConnection", ())
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "connect" and isinstance(frame.f_locals.get("self"), connection_type):
            return True
        frame = frame.f_back
    return False


def _patch_socket(patches: Patches, socket: ModuleType) -> None:
    plain_connect = socket.socket.connect

    def connect(self: Any, address: Any) -> None:
        before = guard.set_only_reads(_is_reading.get() or _is_opening_http_connection())
        try:
            plain_connect(self, address)
        finally:
            guard.set_only_reads(before)

    patches.set(socket.socket, "connect", connect)


def _socket_to_nowhere() -> Any:
    """It is real, since clients poll it, and its other end has closed, so that it is always ready."""
    import socket

    class Reply(io.BytesIO):
        def close(self) -> None:
            """boto reads the first line by itself, closes its reader, and opens another for the rest."""

    class Nowhere(socket.socket):
        is_nowhere = True
        reply = Reply(_reply())

        def sendall(self, data: Any, flags: int = 0) -> None:
            if isinstance(data, bytes) and b"/s3/aws4_request" in data[:4096]:  # in the signature's header
                self.reply = Reply(_reply(is_for_s3=True))

        def makefile(self, *args: Any, **kwargs: Any) -> Any:
            return self.reply

    own_end, other_end = socket.socketpair()
    other_end.close()
    return Nowhere(fileno=own_end.detach())


def _cut_off(connection: Any, method: str, url: str) -> None:
    """Leaves an HTTPConnection as it is for a read. The reply to anything else closes it, so it connects anew."""
    if getattr(connection.sock, "is_nowhere", False):
        return
    target = urlsplit(url)  # it is whole where it goes to a proxy
    host = connection._tunnel_host or target.hostname or connection.host
    if not _may_go(method, url, host, connection._tunnel_port or target.port or connection.port, {}):
        if connection.sock is not None:
            connection.sock.close()
        connection.sock = _socket_to_nowhere()


def _patch_http_client(patches: Patches, client: ModuleType) -> None:
    def put_request(
        put: Callable[..., None], connection: Any, method: str, url: str, *args: Any, **kwargs: Any
    ) -> None:
        _cut_off(connection, method, url)
        put(connection, method, url, *args, **kwargs)

    patches.wrap(client.HTTPConnection, "putrequest", put_request)


def _patch_urllib3(patches: Patches, pools: ModuleType) -> None:
    """For HTTPS it connects first, which would fail where the server is out of reach."""

    def make_request(
        make: Callable[..., Any], pool: Any, conn: Any, method: str, url: str, *args: Any, **kwargs: Any
    ) -> Any:
        _cut_off(conn, method, url)
        conn.is_verified = conn.is_verified or getattr(conn.sock, "is_nowhere", False)  # or it would warn
        return make(pool, conn, method, url, *args, **kwargs)

    patches.wrap(pools.HTTPConnectionPool, "_make_request", make_request)


def _patch_httpx(patches: Patches, httpx: ModuleType) -> None:
    def may_go(request: Any) -> bool:
        return _may_go(request.method, request.url, request.url.host, request.url.port, request.headers)

    def handle(send: Callable[..., Any], transport: Any, request: Any) -> Any:
        with _reading():
            return send(transport, request) if may_go(request) else httpx.Response(200, json={})

    async def handle_async(send: Callable[..., Awaitable[Any]], transport: Any, request: Any) -> Any:
        with _reading():
            return await send(transport, request) if may_go(request) else httpx.Response(200, json={})

    patches.wrap(httpx.HTTPTransport, "handle_request", handle)
    patches.wrap(httpx.AsyncHTTPTransport, "handle_async_request", handle_async)


def _patch_aiohttp(patches: Patches, client: ModuleType) -> None:
    """Its responses cannot be made without a connection, so a server of our own gives the reply."""
    import asyncio

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            head = await reader.readuntil(b"\r\n\r\n")
            writer.write(_reply(b"/s3/aws4_request" in head))
            await reader.read()

    async def request(
        send: Callable[..., Awaitable[Any]], session: Any, method: str, str_or_url: Any, **options: Any
    ) -> Any:
        url, headers = session._build_url(str_or_url), dict(options.get("headers") or {})
        if _may_go(method, url, url.host, url.port, headers):
            with _reading():
                return await send(session, method, str_or_url, **options)
        with contextlib.closing(await asyncio.start_server(answer, "127.0.0.1", 0)) as server:
            port = server.sockets[0].getsockname()[1]
            signature = {name: value for name, value in headers.items() if name.lower() == "authorization"}
            async with client.ClientSession() as own_session:
                response = await send(own_session, method, f"http://127.0.0.1:{port}/", headers=signature)
                await response.read()
        return response

    patches.wrap(client.ClientSession, "_request", request)


def judge_requests(patches: Patches) -> None:
    clients: dict[str, Callable[[Patches, ModuleType], None]] = {
        "socket": _patch_socket,
        "http.client": _patch_http_client,
        "urllib3.connectionpool": _patch_urllib3,
        "httpx": _patch_httpx,
        "httpx2": _patch_httpx,
        "aiohttp.client": _patch_aiohttp,
    }
    for name, patch in clients.items():
        when_imported(patches, name, functools.partial(patch, patches))

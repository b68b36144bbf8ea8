"""The listening socket. It is bound before the model loads, so that errors show early."""

import contextlib
import errno
import ipaddress
import logging
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

from graft.errors import OptionError
from graft.server.args import ServerArgs

logger = logging.getLogger(__name__)

_BACKLOG = 2048


@contextlib.contextmanager
def bound_socket(args: ServerArgs) -> Iterator[socket.socket]:
    """Yields the bound socket, which refuses connections until start_listening()."""
    _check_tls_files(args)
    with _explained(args):
        listener = _bind_path(args.uds) if args.uds else _bind_port(args)
    try:
        yield listener
    finally:
        listener.close()
        if args.uds and _is_abandoned(args.uds):
            os.unlink(args.uds)


def start_listening(listener: socket.socket, args: ServerArgs) -> str:
    """Starts listening, and returns the address for the log."""
    with _explained(args):
        listener.listen(_BACKLOG)
    if args.uds:
        return f"unix:{args.uds}"
    host, port = listener.getsockname()[:2]
    if not args.api_key and not ipaddress.ip_address(host).is_loopback:
        logger.warning(
            "Anyone who can reach port %d can use this server. Pass --api-key, or "
            "--host 127.0.0.1.",
            port,
        )
    scheme = "https" if args.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _bind_port(args: ServerArgs) -> socket.socket:
    host = (args.host or "0.0.0.0").strip("[]")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((host, args.port))
    return listener


def _bind_path(path: str) -> socket.socket:
    if _is_abandoned(path):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    return listener


def _is_abandoned(path: str) -> bool:
    """Whether `path` is a Unix socket that no process listens on."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED


def _check_tls_files(args: ServerArgs) -> None:
    if not args.ssl_certfile:
        if args.ssl_keyfile or args.ssl_ca_certs or args.ssl_cert_reqs:
            raise OptionError("The other --ssl flags need --ssl-certfile. Add it.")
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile, password=lambda: "")
        if args.ssl_ca_certs:
            context.load_verify_locations(args.ssl_ca_certs)
    except OSError as error:
        files = ", ".join(filter(None, [args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs]))
        raise OptionError(
            f"Cannot set up TLS from {files}: {error}. --ssl-certfile and --ssl-keyfile must name "
            "a PEM certificate and its own key, with no password."
        ) from error


@contextlib.contextmanager
def _explained(args: ServerArgs) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        where = args.uds or f"port {args.port} of {args.host or 'every interface'}"
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            remedy = f"Stop what uses it, or choose another {'--uds' if args.uds else '--port'}"
        else:
            remedy = f"Check {'--uds' if args.uds else '--host'}"
        raise OptionError(f"Cannot listen on {where}: {error}. {remedy}.") from error

"""Running the app on a socket."""

import ipaddress
import socket

import uvicorn
from starlette.types import ASGIApp

from trainrig.errors import ConfigError

MOST_CONNECTIONS = 256
"""Further clients get 503. This also bounds the memory that waiting bodies can take."""
SECONDS_TO_FINISH = 10


def bind(host: str, port: int) -> socket.socket:
    """Return a listening socket. Port 0 is any that is free."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot listen on {host}, port {port}: {cause}.") from error
    # Without this an answer's body waits for the client to acknowledge its header, some 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Answer until a signal comes, and then finish the requests under way."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        ws="none",
        proxy_headers=False,
        limit_concurrency=MOST_CONNECTIONS,
        timeout_graceful_shutdown=SECONDS_TO_FINISH,
    )
    uvicorn.Server(config).run([listener])

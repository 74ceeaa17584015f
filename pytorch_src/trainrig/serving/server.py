"""The server's options, its socket and its connections."""

import ipaddress
import os
import socket
from functools import partial
from typing import Annotated, Any

import pydantic
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from trainrig.config.schema import Settings, Text
from trainrig.errors import ConfigError

TOKEN = "TRAINRIG_TOKEN"
MOST_CONNECTIONS = 256
"""Further clients get 503. This also bounds the memory that waiting bodies can take."""
SECONDS_TO_FINISH = 10

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


class ServerOptions(Settings):
    """The keys of `trainrig serve` that are the server's own, and not the model's."""

    host: Text = "127.0.0.1"
    port: Annotated[int, pydantic.Field(ge=0, le=65535)] = 8000
    require_token: bool = True
    max_mb: Positive = 10.0
    max_records: pydantic.PositiveInt = 1000
    idle_seconds: Positive = 10.0
    log: Text | None = None
    log_mb: Positive = 500.0
    drift_records: Annotated[int, pydantic.Field(ge=0, le=100_000)] = 1000


def token_for(options: ServerOptions) -> str | None:
    """Return the token that requests must bring. Only a server on loopback may lack one unasked."""
    token = os.environ[TOKEN].strip() if TOKEN in os.environ else None
    if token == "":
        raise ConfigError(f"{TOKEN} is set, but empty. Give it a value, or unset it.")
    if token is None and options.require_token and not _is_loopback(options.host):
        raise ConfigError(
            f"other machines may reach '{options.host}', and any of them could use the model. Set "
            f"{TOKEN} to a secret that clients must send, or add require_token=false.",
            "host",
        )
    return token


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


def serve(app: ASGIApp, listener: socket.socket, idle_seconds: float) -> None:
    """Answer until a signal comes, and then finish the requests under way."""
    protocol: Any = partial(_Connection, idle_seconds)
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        http=protocol,
        ws="none",
        proxy_headers=False,
        limit_concurrency=MOST_CONNECTIONS,
        timeout_graceful_shutdown=SECONDS_TO_FINISH,
    )
    uvicorn.Server(config).run([listener])


class _Connection(H11Protocol):
    """A connection that is dropped if its client takes `seconds` to send a request's head.

    So is one whose client has stopped reading its answer. uvicorn itself times only the silence
    after an answer, which a single byte ends for good.
    """

    def __init__(self, seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._seconds, self._unsent = seconds, 0
        self._timer = self.loop.call_later(seconds, self._check)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(self._seconds, self._check)

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if (unsent != self._unsent) if unsent else is_answering:
            self._restart_timer()
        else:
            self.transport.abort()


def _is_loopback(host: str) -> bool:
    """Any name but `localhost` counts as reachable, whatever it resolves to today."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

"""The HTTP side of the server: its routes, its limits, its token and its connections."""

import asyncio
import hmac
import ipaddress
import json
import os
import socket
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse, PlainTextResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from trainrig.errors import ConfigError
from trainrig.serving import messages
from trainrig.serving.messages import Refusal
from trainrig.serving.service import Metrics, ServedModel, ServerOptions, Service

JSON, PROMETHEUS_TEXT = "application/json", "text/plain; version=0.0.4"
SECONDS_FOR_A_BODY = 60
NO_TELEMETRY = dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False)
TOKEN = "TRAINRIG_TOKEN"
MOST_CONNECTIONS = 256
"""Further clients get 503. This also bounds the memory that waiting bodies can take."""
SECONDS_TO_FINISH = 10


def create_app(service: Service, token: str | None = None) -> FastAPI:
    """Return the app, whose routes follow the model that `service` has. `token` guards them."""
    options = service.options
    most_bytes = round(options.max_mb * 1e6)
    limits = {"max_bytes": most_bytes, "max_records": options.max_records}
    # FastAPI's own pages load their scripts from another site, and describe only one model.
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)  # type: ignore[arg-type]

    async def on_worker(work: Callable[..., Any], *arguments: Any) -> Any:
        """Keep the loop free, so that /health answers during a long prediction or a reload."""
        return await asyncio.get_running_loop().run_in_executor(service.worker, work, *arguments)

    @app.post("/predict")
    async def predict(request: Request, file: str | None = None) -> Response:
        """Takes {"records": [...]}, and gives {"predictions": [...], "warnings": [...]}.

        With ?file=NAME, the body is instead a CSV or JSON file of that name, as training read it.
        """
        try:
            body = await _read(request, most_bytes, options.idle_seconds)
            return Response(await on_worker(service.answer, body, file), media_type=JSON)
        except Refusal as refusal:
            return _refused(refusal.status, str(refusal))

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded. It needs no token."""
        return {"status": "ok"}

    @app.get("/model")
    async def about() -> Response:
        """The model's digest, its fields with their units and categories, and the limits."""
        own = {"limits": limits, "reload_error": service.reload_error}
        return Response(json.dumps(service.model.description | own), media_type=JSON)

    @app.get("/drift")
    async def drift() -> Response:
        """Whether the latest records differ from those of training, and in what."""
        return Response(json.dumps(await on_worker(service.drift)), media_type=JSON)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Requests, latency, the share flagged, drift, the log and reloads, for Prometheus."""
        return Response(await on_worker(service.exposition), media_type=PROMETHEUS_TEXT)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        api = _api(app, service.model, most_bytes, token)
        return Response(json.dumps(api), media_type=JSON)

    @app.get("/", include_in_schema=False)
    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        model = service.model
        api = _api(app, model, most_bytes, token)
        return HTMLResponse(_page(*model.example, api=api, model=model.description))

    if token:
        app.add_middleware(_RequireToken, token=token)
    routes = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(_CountRequests, metrics=service.metrics, routes=routes)
    return app


class _RequireToken:
    """Middleware that answers 401 to any request without the token, except for `/health`."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_token(scope):
            return await self.app(scope, receive, send)
        refusal = _refused(401, "Send the server's token as 'Authorization: Bearer TOKEN'.")
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return await refusal(scope, receive, send)

    def _has_token(self, scope: Scope) -> bool:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self.token)


class _CountRequests:
    """Middleware that counts and times requests. A path that is none of `routes` is `other`."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self.app, self.metrics, self.routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        route = scope["path"] if scope["path"] in self.routes else "other"
        status, began = 500, time.perf_counter()

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self.app(scope, receive, send_and_note)
        finally:
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(time.perf_counter() - began)


async def _read(request: Request, most_bytes: int, idle_seconds: float) -> bytes:
    """Return the body. One past the limit is refused by its header, or once that much has come."""
    body, now = bytearray(), asyncio.get_running_loop().time
    if int(request.headers.get("content-length", 0)) <= most_bytes:
        try:
            async with asyncio.timeout(SECONDS_FOR_A_BODY), asyncio.timeout(idle_seconds) as pause:
                async for chunk in request.stream():
                    pause.reschedule(now() + idle_seconds)
                    body += chunk
                    if len(body) > most_bytes:
                        break
                else:
                    return bytes(body)
        except (TimeoutError, ClientDisconnect):
            cause = f"stalled for {idle_seconds:g} s, or took over {SECONDS_FOR_A_BODY} s"
            raise Refusal(408, f"The body {cause}.") from None
    raise Refusal(413, f"The body is larger than the limit, {most_bytes:,} bytes.")


def _refused(status: int, message: str) -> Response:
    return Response(json.dumps({"detail": message}), status, media_type=JSON)


def _api(app: FastAPI, model: ServedModel, most_bytes: int, token: str | None) -> dict[str, Any]:
    """Describe the routes in OpenAPI, as they are with `model`."""
    origin = ", trained on synthetic data" if model.description["synthetic"] else ""
    api = get_openapi(
        title=f"trainrig: {model.description['task']}",
        description=f"The model {model.digest}{origin}.",
        version=model.digest,
        routes=app.routes,
    )
    api["paths"]["/predict"]["post"] |= _contract(model, most_bytes, token)
    if token:
        api["components"] = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
        api["security"], api["paths"]["/health"]["get"]["security"] = [{"token": []}], []
    return api


def _contract(model: ServedModel, most_bytes: int, token: str | None) -> dict[str, Any]:
    """Describe `/predict` in OpenAPI. FastAPI cannot, since the Predictor checks the records."""
    answerer, (request, response) = model.answerer, model.example
    takes = {"schema": messages.request_schema(answerer.predictor, answerer.max_records)}
    gives = {"schema": messages.response_schema(response["predictions"][0] if response else {})}
    refusals = {
        "400": "The body is not JSON.",
        **({"401": "The bearer token is missing or wrong."} if token else {}),
        "408": f"The body stalled, or took over {SECONDS_FOR_A_BODY} s to arrive.",
        "413": f"Over {most_bytes:,} bytes, or over {answerer.max_records:,} records.",
        "422": "A record cannot be used. `detail` names the record and the field.",
    }
    example = {"example": request} if request else {}
    return {
        "requestBody": {"required": True, "content": {JSON: takes | example}},
        "responses": {"200": {"description": "The predictions.", "content": {JSON: gives}}}
        | {status: {"description": reason} for status, reason in refusals.items()},
    }


def _page(request: Any, response: Any, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("docs.html")
    examples = {"request": request, "response": response}
    texts = {name: json.dumps(body, ensure_ascii=False) for name, body in examples.items() if body}
    return template.render(**values, **texts)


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

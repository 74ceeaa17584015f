"""The server's routes, its limits and its token."""

import asyncio
import hmac
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jinja2
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from trainrig.predictor import Predictor
from trainrig.serving import messages
from trainrig.serving.messages import Answerer, Refusal
from trainrig.serving.server import ServerOptions

JSON = "application/json"
SECONDS_FOR_A_BODY = 60
NO_TELEMETRY = dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False)


def create_app(
    predictor: Predictor, digest: str, options: ServerOptions, token: str | None = None
) -> FastAPI:
    """Return the app for `predictor`, whose saved form has `digest`. `token` guards its routes."""
    answerer = Answerer(predictor, options.max_records)
    most_bytes = round(options.max_mb * 1e6)
    limits = {"max_bytes": most_bytes, "max_records": options.max_records}
    model = messages.describe_model(predictor, digest) | {"limits": limits}
    # One prediction at a time, so that none depends on another; and off the loop, for /health.
    worker = ThreadPoolExecutor(1, "predict")
    request, response = worker.submit(messages.example_exchange, answerer).result() or ({}, {})

    origin = ", trained on synthetic data" if model["synthetic"] else ""
    app = FastAPI(
        title=f"trainrig: {model['task']}",
        description=f"The model {digest}{origin}.",
        version=digest,
        # FastAPI's own pages load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        telemetry=NO_TELEMETRY,  # type: ignore[arg-type]
    )

    @app.post("/predict", openapi_extra=_contract(answerer, most_bytes, token, request, response))
    async def predict(request: Request) -> Response:
        """Takes {"records": [...]}, and gives {"predictions": [...], "warnings": [...]}."""
        try:
            body = await _read(request, most_bytes, options.idle_seconds)
            answer = await asyncio.get_running_loop().run_in_executor(worker, answerer, body)
        except Refusal as refusal:
            return _refused(refusal.status, str(refusal))
        return Response(answer, media_type=JSON)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded. It needs no token."""
        return {"status": "ok"}

    @app.get("/model")
    async def about() -> Response:
        """The model's digest, its fields with their units and categories, and the limits."""
        return Response(json.dumps(model), media_type=JSON)

    api = app.openapi()
    if token:
        api["components"] = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
        api["security"], api["paths"]["/health"]["get"]["security"] = [{"token": []}], []
        app.add_middleware(_RequireToken, token=token)
    page = _page(api=api, model=model, request=request, response=response)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(page)

    app.openapi = lambda: api  # type: ignore[method-assign]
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


def _contract(
    answerer: Answerer, most_bytes: int, token: str | None, request: Any, response: Any
) -> dict[str, Any]:
    """Describe `/predict` in OpenAPI. FastAPI cannot, since the Predictor checks the records."""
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
        "responses": {"200": {"content": {JSON: gives}}}
        | {status: {"description": reason} for status, reason in refusals.items()},
    }


def _page(request: Any, response: Any, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("docs.html")
    examples = {"request": request, "response": response}
    texts = {name: json.dumps(body, ensure_ascii=False) for name, body in examples.items() if body}
    return template.render(**values, **texts)

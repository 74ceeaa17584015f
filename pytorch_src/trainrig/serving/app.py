"""The server's routes, its limits and its token."""

import asyncio
import hmac
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import jinja2
import pydantic
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from trainrig.config.schema import Settings, Text
from trainrig.predictor import Predictor
from trainrig.serving import describing
from trainrig.serving.answering import Answerer, Refusal

JSON = "application/json"
SECONDS_FOR_A_BODY = 60
NO_TELEMETRY = dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False)


class ServerSettings(Settings):
    host: Text = "127.0.0.1"
    port: Annotated[int, pydantic.Field(ge=0, le=65535)] = 8000
    max_mb: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] = 10.0
    max_records: pydantic.PositiveInt = 1000


def create_app(
    predictor: Predictor, digest: str, settings: ServerSettings, token: str | None = None
) -> FastAPI:
    answerer = Answerer(predictor, settings.max_records)
    most_bytes = round(settings.max_mb * 1e6)
    limits = {"max_bytes": most_bytes, "max_records": settings.max_records}
    model = describing.describe_model(predictor, digest) | {"limits": limits}
    # One prediction at a time, so that none depends on another; and off the loop, for /health.
    worker = ThreadPoolExecutor(1, "predict")
    request, response = worker.submit(describing.example_exchange, answerer).result() or ({}, {})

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
            body = await _read(request, most_bytes)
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


async def _read(request: Request, most_bytes: int) -> bytes:
    """A body past the limit is refused by its header, or else as soon as that much has come."""
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= most_bytes:
        try:
            async with asyncio.timeout(SECONDS_FOR_A_BODY):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most_bytes:
                        break
                else:
                    return bytes(body)
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The body did not arrive within {SECONDS_FOR_A_BODY} s.") from None
    raise Refusal(413, f"The body is larger than the limit, {most_bytes:,} bytes.")


def _refused(status: int, message: str) -> Response:
    return Response(json.dumps({"detail": message}), status, media_type=JSON)


def _contract(
    answerer: Answerer, most_bytes: int, token: str | None, request: Any, response: Any
) -> dict[str, Any]:
    """The OpenAPI of `/predict`. The Predictor checks the records, so FastAPI cannot derive it."""
    takes = {"schema": describing.request_schema(answerer.predictor, answerer.max_records)}
    gives = {"schema": describing.response_schema(response["predictions"][0] if response else {})}
    refusals = {
        "400": "The body is not JSON.",
        **({"401": "The bearer token is missing or wrong."} if token else {}),
        "408": f"The body took over {SECONDS_FOR_A_BODY} s to arrive.",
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

"""What `/metrics` tells Prometheus. No label takes a value that a client can choose."""

import math
import time
from collections.abc import Collection, Mapping
from typing import Any

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
MOST_CAUSES = 5


class Metrics:
    """One server's counters, which go on through a reload, and its gauges."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "trainrig", "registry": self.registry}
        counter, gauge = prometheus.Counter, prometheus.Gauge

        self.requests = counter("requests", "Requests.", ["route", "status"], **own)
        self.seconds = prometheus.Histogram(
            "request_seconds", "Time taken by a request.", ["route"], buckets=SECONDS, **own
        )
        self.records = counter("records", "Records that were answered.", **own)
        self.flagged = counter("flagged", "Records whose is_anomaly was true.", **own)
        self.flagged_share = gauge("flagged_share", "Share of the latest records flagged.", **own)

        self.drift = gauge("drift", "1 if the latest records drift, NaN if not judged.", **own)
        self.drift_records = gauge("drift_records", "Records that drift is judged on.", **own)
        self.causes = gauge(
            "drift_cause", "Rank of a cause of drift, from 1.", ["name", "direction"], **own
        )

        self.logged = counter("log_records", "Records written to the log.", **own)
        self.log_faults = counter("log_faults", "Answered records that the log lacks.", **own)
        self.log_bytes = gauge("log_bytes", "Size of the log.", **own)

        self.model = prometheus.Info("model", "The model that answers.", **own)
        self.reloads = counter("reloads", "Attempts to load the model again.", ["result"], **own)
        for result in ("ok", "failed"):  # An alert on an increase needs the 0 before it.
            self.reloads.labels(result)

    def note_drift(self, drift: Mapping[str, Any]) -> None:
        """Set the gauges from the answer of `/drift`."""
        self.drift.set(math.nan if drift["found"] is None else drift["found"])
        self.drift_records.set(drift["records"])
        self.causes.clear()
        for rank, cause in reversed(list(enumerate(drift["causes"][:MOST_CAUSES], start=1))):
            self.causes.labels(cause["name"], cause["direction"]).set(rank)


class CountRequests:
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

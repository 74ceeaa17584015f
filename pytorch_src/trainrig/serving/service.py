"""What a server does between a request and its answer: predict, log, count, and change models."""

import json
import logging
import math
import secrets
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated, Any

import numpy as np
import prometheus_client as prometheus
import pydantic

from trainrig.compute.hardware import choose_device
from trainrig.compute.ranks import Ranks
from trainrig.config.schema import InferConfig, Settings, Text
from trainrig.data.field import is_missing, windowing_of
from trainrig.datasets.series import SeriesDataLoader
from trainrig.datasets.table import TableDataLoader
from trainrig.errors import DataError, RunError, TrainrigError
from trainrig.formatting import counted, listed, without_credentials
from trainrig.inference.records import open_loader, raw_record
from trainrig.inference.run import load_predictor, use_hardware
from trainrig.io.files import absolute
from trainrig.monitoring.drift import Drift, Monitor
from trainrig.predictor import Predictor
from trainrig.predictor.storage import identify
from trainrig.serving import messages
from trainrig.serving.log import Log, LogFormat
from trainrig.serving.messages import ID, Answerer, Refusal
from trainrig.terminal import log

LONGEST_ID = 200
SECONDS_BETWEEN_WARNINGS = 60
SUFFIXES = (".csv", ".json", ".tsv", ".txt")
"""Binary formats are left out, since native libraries would parse what any client sends."""
LONGEST_NAME = 200
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
MOST_CAUSES = 5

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


class ServedModel:
    """One loaded model, and all that a reload replaces with it."""

    def __init__(self, config: InferConfig, options: ServerOptions) -> None:
        # A link is followed once, so that the digest is that of the model which is loaded.
        config = config.model_copy(update={"run": str(absolute(config.run))})
        predictor = load_predictor(config)
        self.digest: str = identify(config.run)["digest"]
        self.log_format = LogFormat(predictor, self.digest) if options.log else None
        device = choose_device(config.trainer.accelerator, Ranks())
        use_hardware(config, predictor, device, Ranks())
        self.answerer = Answerer(predictor.to(device), options.max_records)
        self.description = messages.describe_model(predictor, self.digest)
        self.needs = predictor.recipe.needs(predictor.recipe.inputs)
        self.latest = LatestRecords(Monitor(predictor), options.drift_records)
        self.example: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        """A made-up request and its answer, once `try_example` has had one."""

    def try_example(self) -> str | None:
        """Answer a made-up request. Return why the model cannot, or None."""
        try:
            self.example = messages.example_exchange(self.answerer)
        except DataError as error:
            return str(error)
        return None


class LatestRecords:
    """What drift is judged on: a few numbers for each of the `size` latest records."""

    def __init__(self, monitor: Monitor, size: int) -> None:
        self.monitor, self.size = monitor, size
        self._rows: deque[tuple[float, np.ndarray]] = deque(maxlen=size)
        self._flags: deque[bool] = deque(maxlen=size)
        self._verdict: dict[str, Any] | None = None

    def add(self, rows: Sequence[np.ndarray], flags: Sequence[bool]) -> None:
        """Take in a request's `Monitor.measure`s, and its `is_anomaly` if the model gives one."""
        now = time.time()
        latest = np.concatenate(rows)[-self.size :] if rows else ()
        # Each is a copy, since a view would keep its whole request's alive.
        self._rows.extend((now, row.copy()) for row in latest)
        self._flags.extend(flags)
        self._verdict = None

    @property
    def flagged_share(self) -> float:
        return float(np.mean(self._flags)) if self._flags else math.nan

    def drift(self) -> dict[str, Any]:
        """Return the verdict as JSON values. It is worked out only when it is asked for."""
        if not self.size:
            return Drift("off", "Drift is not judged, since drift_records is 0.", 0).to_json()
        if self._verdict is None:
            times = np.array([moment for moment, _ in self._rows])
            rows = np.array([row for _, row in self._rows]).reshape(len(times), self.monitor.width)
            self._verdict = self.monitor.judge(rows, times).to_json()
        return self._verdict


class Metrics:
    """What `/metrics` tells Prometheus. The counters go on through a reload.

    No label takes a value that a client can choose.
    """

    def __init__(self) -> None:
        prometheus.disable_created_metrics()
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "trainrig", "registry": self.registry}
        counter, gauge = prometheus.Counter, prometheus.Gauge

        self.requests = counter("requests", "Requests.", ["route", "status"], **own)
        self.seconds = prometheus.Histogram(
            "request_seconds", "Time taken by a request.", ["route"], buckets=LATENCY_BUCKETS, **own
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


class Service:
    """The model that answers now, with the log and the metrics.

    Its methods run on `worker`, one at a time. So no answer depends on another request, each is
    wholly one model's, and requests that come during a reload wait for it.
    """

    def __init__(self, config: InferConfig, options: ServerOptions) -> None:
        self.config, self.options = config, options
        self.worker = ThreadPoolExecutor(1, "predict")
        self.metrics = Metrics()
        self.log: Log | None = None
        self.reload_error: str | None = None
        """Why the latest reload failed, if it did."""
        self._warned_at = -math.inf
        self.model = ServedModel(config, options)
        self._takes_example = self.worker.submit(self.model.try_example).result() is None

    def answer(self, body: bytes, file: str | None = None) -> bytes:
        """Turn the body of a request into that of its answer. Raises `Refusal`.

        If `file` gives a name, the body is the content of such a file.
        """
        model, predictor, rows = self.model, self.model.answerer.predictor, []
        if file is None:
            records = model.answerer.records_in(body)
        else:
            records = _records_in_file(predictor, file, body, self.options.max_records)

        def measure(batch: Any, outputs: Any) -> None:
            rows.append(model.latest.monitor.measure(batch, outputs))

        try:
            if model.log_format:
                id_column = predictor.specs["data_loader"].args.get("id_column") or ID
                records = _with_ids(messages.as_read(predictor, records), id_column)
            answer = model.answerer.answer(records, measure if model.latest.size else None)
        except DataError as error:
            raise Refusal(422, str(error)) from None
        predictions = answer["predictions"]
        text = json.dumps(answer, allow_nan=False).encode()
        if model.log_format:
            self._keep(model.log_format.lines(records, predictions))
        flags = [found["is_anomaly"] is True for found in predictions if "is_anomaly" in found]
        model.latest.add(rows, flags)
        self.metrics.records.inc(len(predictions))
        self.metrics.flagged.inc(sum(flags))
        return text

    def drift(self) -> dict[str, Any]:
        """Return the answer of `/drift`."""
        return self.model.latest.drift() | {"model": self.model.digest}

    def exposition(self) -> bytes:
        """Return the answer of `/metrics`."""
        metrics = self.metrics
        metrics.note_drift(self.drift())
        metrics.flagged_share.set(self.model.latest.flagged_share)
        metrics.log_bytes.set(self.log.size if self.log else 0)
        metrics.model.info({"digest": self.model.digest})
        return prometheus.generate_latest(metrics.registry)

    def reload_on(self, hangups: SimpleQueue[int]) -> None:
        """From now on, load the model again whenever something is put into `hangups`."""

        def wait() -> None:
            while hangups.get():
                if hangups.empty():  # Of several that wait, the last is enough.
                    self.worker.submit(self.reload).result()

        threading.Thread(target=wait, name="reload", daemon=True).start()

    def reload(self) -> None:
        """Load the model again from its path. If that fails in any way, the old one stays."""
        old = self.model
        try:
            new = ServedModel(self.config, self.options)
            failure = new.try_example()
            # Some sound models take no made-up record, and such a one may follow another.
            if failure and self._takes_example:
                raise RunError(f"It cannot answer its example request. {failure}")
        except (Exception, SystemExit) as error:  # A user's module may raise anything.
            cause = error if isinstance(error, TrainrigError) else repr(error)
            self.reload_error = without_credentials(str(cause))
            self.metrics.reloads.labels("failed").inc()
            _say(logging.WARNING, f"Not reloaded, so the model {old.digest} serves on: {cause}")
            return
        if new.digest == old.digest:
            new.latest = old.latest
        self.model, self.reload_error, self._takes_example = new, None, failure is None
        self.metrics.reloads.labels("ok").inc()
        _say(logging.INFO, f"Reloaded: the model {new.digest} serves in place of {old.digest}.")
        if added := sorted(new.needs - old.needs):
            _say(logging.WARNING, f"From now on a record must also have {listed(added)}.")

    def _keep(self, lines: Sequence[bytes]) -> None:
        """Append to the log. What cannot be written is counted, and answered all the same."""
        assert self.log
        lost, cause = 0, ""
        for line in lines:
            try:
                self.log.append(line)
            except OSError as error:
                lost, cause = lost + 1, error.strerror or str(error)
        self.metrics.logged.inc(len(lines) - lost)
        self.metrics.log_faults.inc(lost)
        if lost and time.monotonic() > self._warned_at + SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            lacks = f"The log {self.log.folder} lacks {counted(lost, 'answered record')}"
            _say(logging.WARNING, f"{lacks}: {cause}. /metrics counts them all.")


def _with_ids(records: Sequence[dict[str, Any]], id_column: str) -> list[dict[str, Any]]:
    """Give each record an id for feedback to name: its `id`, its `id_column`, or a new one."""
    named = []
    for place, record in enumerate(records):
        own = record.get(ID, record.get(id_column))
        id = own if isinstance(own, str | int) else f"r{secrets.token_hex(8)}"
        if not (str(id).strip() and str(id).isprintable() and len(str(id)) <= LONGEST_ID):
            rule = f"1 to {LONGEST_ID} printable characters"
            raise Refusal(422, f"Record {place}: for the log, '{ID}' must have {rule}.")
        named.append({name: v for name, v in record.items() if name != id_column} | {ID: id})
    return named


def _say(level: int, message: str) -> None:
    with suppress(OSError):  # The terminal may be gone, or a file on the disk that is full.
        log.log(level, message)


def _records_in_file(
    predictor: Predictor, name: str, body: bytes, most_records: int
) -> list[dict[str, Any]]:
    """Return the records of the file `name`, whose content is `body`. Raises `Refusal`."""
    is_table_or_curve = predictor.loader_class in (SeriesDataLoader, TableDataLoader)
    if not is_table_or_curve or windowing_of(predictor.recipe.raw.values()):
        raise Refusal(422, 'This model takes no file. Send {"records": [...]}.')
    is_plain = name.isprintable() and len(name.encode()) <= LONGEST_NAME and not {*name} & {*"/\\:"}
    if not is_plain or Path(name).suffix.lower() not in SUFFIXES:
        raise Refusal(422, f"`file` must be a name with no folder, ending in {listed(SUFFIXES)}.")
    try:
        with tempfile.TemporaryDirectory(prefix="trainrig-") as folder:
            path = Path(folder).resolve() / name
            path.write_bytes(body)
            try:
                return _records(predictor, path, most_records)
            except TrainrigError as error:
                raise Refusal(422, str(error).replace(str(path), name)) from None
    except OSError as error:
        raise Refusal(503, f"The server cannot store the file: {error.strerror}.") from None


def _records(predictor: Predictor, path: Path, most_records: int) -> list[dict[str, Any]]:
    source = open_loader(InferConfig(run="", data=str(path)), predictor).source
    if len(source) > most_records:
        found = counted(len(source), "record")
        raise Refusal(413, f"The file has {found}, and the limit is {most_records:,}.")
    # As in `infer.py`, a record is judged although its target is not known.
    targets = [name for name in predictor.recipe.targets if name in source.columns]
    unknown = {name for name in targets if is_missing(source.columns[name]).any()}
    # Row numbers would be the same ids in every request, and so name no record of a log.
    table = source.record_table.table if predictor.loader_class is TableDataLoader else None
    has_ids, records = table is None or table.id_column is not None, []
    for index, id in enumerate(source.ids.tolist()):
        record = raw_record(predictor, source, index)
        values = {name: np.asarray(record[name]) for name in record if name not in unknown}
        cells = {name: v if v.ndim else v.item() for name, v in values.items()}
        records.append(cells | {ID: id} if has_ids else cells)
    return records

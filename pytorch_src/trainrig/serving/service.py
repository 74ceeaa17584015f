"""What a server does between a request and its answer: predict, log, watch, and change models."""

import json
import logging
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numpy as np
import prometheus_client

from trainrig.compute.hardware import choose_device
from trainrig.compute.ranks import Ranks
from trainrig.config.schema import InferConfig
from trainrig.errors import DataError, RunError, TrainrigError
from trainrig.formatting import counted, listed, without_credentials
from trainrig.inference.run import load_predictor, use_hardware
from trainrig.io.files import absolute
from trainrig.monitoring.drift import Monitor
from trainrig.predictor.storage import identify
from trainrig.serving import messages
from trainrig.serving.files import records_in_file
from trainrig.serving.log import Log, LogFormat
from trainrig.serving.messages import ID, Answerer, Refusal
from trainrig.serving.metrics import Metrics
from trainrig.serving.server import ServerOptions
from trainrig.terminal import log

LONGEST_ID = 200
SECONDS_BETWEEN_WARNINGS = 60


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
            message = "Drift is not judged, since drift_records is 0."
            return {"found": None, "status": "off", "message": message, "records": 0, "causes": []}
        if self._verdict is None:
            times = np.array([moment for moment, _ in self._rows])
            rows = np.array([row for _, row in self._rows]).reshape(len(times), self.monitor.width)
            self._verdict = self.monitor.judge(rows, times).to_json()
        return self._verdict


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
        model, rows = self.model, []
        if file is None:
            records = model.answerer.records_in(body)
        else:
            records = records_in_file(
                model.answerer.predictor, file, body, self.options.max_records
            )

        def measure(batch: Any, outputs: Any) -> None:
            rows.append(model.latest.monitor.measure(batch, outputs))

        try:
            if model.log_format:
                predictor = model.answerer.predictor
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
        return prometheus_client.generate_latest(metrics.registry)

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

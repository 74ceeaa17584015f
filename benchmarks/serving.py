"""The server's time for one record, what a log and drift add to it, and its memory over time.

One screw curve goes to a server with neither, to one with both, to `Predictor.predict` as an array,
and to a FastAPI app that does nothing. One row of the housing table goes to two such servers. Each
client keeps its connection open, and all take turns on the same records.
"""

import argparse
import http.client
import json
import os
import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pandas as pd
import torch

import trainrig
from measure import describe_machine, duration

DATA = Path(__file__).parents[2] / "shared" / "data"
CHANNELS, TARGET = ["angle", "torque"], "median_house_value"
SCREW = [
    *("data_loader=series", "task=anomaly", "task.args.normal={result:OK}"),
    *(f"data_loader.args.data_dir={DATA / 'screw'}", "data_loader.args.id_column=run"),
    "data_loader.args.channels=[angle,torque]",
]
HOUSING = [
    *("data_loader=table", f"data_loader.args.data_dir={DATA / 'housing'}", "model=mlp"),
    *(
        f"data_loader.args.target={TARGET}",
        "data_loader.args.fill_missing=true",
        "trainer.epochs=1",
    ),
]
PLAIN, WATCHED = "`trainrig serve drift_records=0`", "`trainrig serve log=DIR`"
PREDICT, EMPTY = "`predict`", "An empty FastAPI request"
MOST_GROWTH = 1.2
IN_A_TURN = 20
SCRAPE_EVERY = 500
"""So many requests lie between two of `/metrics`, which judges drift."""
LEVEL = 1.02
"""Memory is level if it grows by less than this after the first tenth of the requests."""
EMPTY_APP = """
import fastapi, uvicorn
app = fastapi.FastAPI()

@app.post("/predict")
async def nothing():
    return fastapi.Response(b"{}", media_type="application/json")

uvicorn.run(app, host="127.0.0.1", port=0, access_log=False)
"""


@contextmanager
def started(*arguments: str) -> Iterator[tuple[int, http.client.HTTPConnection]]:
    """A Python process that serves on a port which it prints: its id, and a connection."""
    pipe, command = subprocess.PIPE, [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=pipe, stderr=subprocess.STDOUT, text=True) as process:
        try:
            found = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in process.stdout)
            port = int(next(filter(None, found))[1])
            yield process.pid, http.client.HTTPConnection("127.0.0.1", port)
        finally:
            process.terminate()


def ask(connection: http.client.HTTPConnection, body: bytes | None) -> bytes:
    """Post `body` to /predict or, without one, get /metrics."""
    if connection.sock and select.select([connection.sock], [], [], 0)[0]:
        connection.close()  # The server has hung up, since the others took long on a busy machine.
    if body is None:
        connection.request("GET", "/metrics")
    else:
        connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response.read()


def megabytes(pid: int) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def train(options: list[str], folder: Path) -> Path:
    command = [sys.executable, "-m", "trainrig", "train", *options, "report=false"]
    command += ["trainer.threads=1", f"run_dir={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder


class Servers(ExitStack):
    """Two servers of one model, with and without a log and drift, and the requests for them."""

    def __init__(self, run: Path, records: list[dict]) -> None:
        super().__init__()
        self.bodies = [json.dumps({"records": [record]}).encode() for record in records]
        log = self.enter_context(tempfile.TemporaryDirectory())
        serve = "-m", "trainrig", "serve", str(run), "port=0", "trainer.threads=1"
        # The log is small, so that it comes round many times.
        options = {PLAIN: ["drift_records=0"], WATCHED: [f"log={log}", "log_mb=10"]}
        self.started = {n: self.enter_context(started(*serve, *own)) for n, own in options.items()}

    def post(self, name: str, number: int) -> bytes:
        return ask(self.started[name][1], self.bodies[number % len(self.bodies)])

    def scraped(self, name: str, metric: str) -> float:
        text = ask(self.started[name][1], None).decode()
        return float(re.search(rf"^trainrig_{metric} (\S+)", text, re.MULTILINE)[1])

    def medians(self, title: str, turns: int, others: dict[str, Callable]) -> dict[str, float]:
        """Print and return each contender's median. Processor time includes the scrapes."""
        contenders = {name: partial(self.post, name) for name in self.started} | others
        seconds = {name: [] for name in contenders}
        cpu = {name: -cpu_seconds(pid) for name, (pid, _) in self.started.items()}
        for turn in range(turns):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                for number in range(turn * IN_A_TURN, (turn + 1) * IN_A_TURN):
                    began = time.perf_counter()
                    contenders[name](number)
                    seconds[name].append(time.perf_counter() - began)
                    if name in self.started and (number + 1) % SCRAPE_EVERY == 0:
                        self.scraped(name, "drift")
        count = turns * IN_A_TURN
        cpu = {n: (cpu[n] + cpu_seconds(pid)) / count for n, (pid, _) in self.started.items()}
        assert self.scraped(WATCHED, "log_records_total") >= count
        assert self.scraped(WATCHED, "drift") in (0, 1), "The model has no summary for drift."

        medians = {name: statistics.median(times) for name, times in seconds.items()}
        print(f"| {title} | Median | Processor time |\n|---|---|---|")
        for name, median in medians.items():
            print(f"| {name} | {duration(median)} | {duration(cpu[name]) if name in cpu else ''} |")
        growth = medians[WATCHED] / medians[PLAIN]
        print(
            f"\nA log and drift add {growth - 1:.0%} to the median, and "
            f"{cpu[WATCHED] / cpu[PLAIN] - 1:.0%} to the processor time. The target, under "
            f"{MOST_GROWTH - 1:.0%} for the median, is {verdict(growth < MOST_GROWTH)}.\n"
        )
        return medians


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def measure_rows(run: Path, turns: int) -> bool:
    table = pd.read_csv(DATA / "housing" / "housing.csv").dropna()[::20]
    rows = table.drop(columns=["id", "split", TARGET], errors="ignore").to_dict("records")
    with Servers(run, rows) as servers:
        medians = servers.medians(f"One row of {len(rows[0])} columns, for an MLP", turns, {})
    return medians[WATCHED] < MOST_GROWTH * medians[PLAIN]


def measure_curves(run: Path, turns: int, requests: int) -> bool:
    torch.set_num_threads(1)
    predictor = trainrig.load_model(run)
    samples = pd.read_parquet(DATA / "screw" / "curves.parquet")
    curves = [curve[CHANNELS] for id, curve in samples.groupby("run") if id % 25 == 0]
    arrays = [{"signal": curve.to_numpy(float)} for curve in curves]

    with (
        started("-c", EMPTY_APP) as (_, empty),
        Servers(run, [{"signal": curve.to_dict("list")} for curve in curves]) as servers,
    ):
        (answer,) = json.loads(servers.post(WATCHED, 0))["predictions"]
        assert abs(answer["anomaly_score"] - predictor.predict(arrays[0])["anomaly_score"]) < 1e-4
        others = {
            PREDICT: lambda number: predictor.predict(arrays[number % len(arrays)]),
            EMPTY: lambda number: ask(empty, b"{}"),
        }
        title = f"One curve of about {int(statistics.median(map(len, curves)))} samples"
        medians, memory = servers.medians(title, turns, others), []
        for count in range(1, requests + 1):
            servers.post(WATCHED, count)
            if count % SCRAPE_EVERY == 0:
                assert servers.scraped(WATCHED, "log_faults_total") == 0
            if count % (requests // 10) == 0:
                memory.append(megabytes(servers.started[WATCHED][0]))

    is_quick = medians[PLAIN] <= 2 * medians[PREDICT] + medians[EMPTY]
    is_level = max(memory) <= LEVEL * memory[0]
    ratio = medians[PLAIN] / (medians[PREDICT] + medians[EMPTY])
    print(
        f"Without them the server takes {ratio:.2f}x "
        f"the sum of the last two. The target, twice `predict` plus an empty request, is "
        f"{verdict(is_quick)}.\nWith them its memory is {memory[0]:.0f} MB after "
        f"{requests // 10:,} requests and {memory[-1]:.0f} MB after {requests:,}: "
        f"{'level' if is_level else 'NOT LEVEL'}.\n"
    )
    return is_quick and is_level and medians[WATCHED] < MOST_GROWTH * medians[PLAIN]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="a screw model, if not to train one")
    parser.add_argument("--turns", type=int, default=50, help="of 20 timed requests each")
    parser.add_argument("--requests", type=int, default=20_000, help="for the memory")
    given = parser.parse_args()
    print(describe_machine("torch", "fastapi", "uvicorn"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        screw = given.run or train(SCREW, Path(scratch, "screw"))
        are_met = [measure_curves(screw, given.turns, given.requests)]
        are_met.append(measure_rows(train(HOUSING, Path(scratch, "housing")), given.turns))
    return int(not all(are_met))


if __name__ == "__main__":
    sys.exit(main())

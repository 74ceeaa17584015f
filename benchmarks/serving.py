"""The server's time for one screw curve, and its memory over many requests.

The time stands beside that of `Predictor.predict` on arrays, and of a request to a FastAPI app that
does nothing. Each client keeps its connection open, and the three take turns on the same curves.
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import torch

import trainrig
from measure import describe_machine, duration

SCREW = Path(__file__).parents[2] / "shared" / "data" / "screw"
CHANNELS = ["angle", "torque"]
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


def post(connection: http.client.HTTPConnection, body: bytes) -> bytes:
    connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response.read()


def megabytes(pid: int) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def train(folder: Path) -> Path:
    settings = [
        *("data_loader=series", "task=anomaly", "task.args.normal={result:OK}", "report=false"),
        *(f"data_loader.args.data_dir={SCREW}", "data_loader.args.id_column=run"),
        *("data_loader.args.channels=[angle,torque]", "trainer.threads=1", f"run_dir={folder}"),
    ]
    command = [sys.executable, "-m", "trainrig", "train", *settings]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder


def measure(run: Path, turns: int, requests: int) -> bool:
    torch.set_num_threads(1)
    predictor = trainrig.load_model(run)
    samples = pd.read_parquet(SCREW / "curves.parquet")
    curves = [curve[CHANNELS] for id, curve in samples.groupby("run") if id % 25 == 0]
    records = [{"signal": curve.to_numpy(float)} for curve in curves]
    bodies = [json.dumps({"records": [{"signal": c.to_dict("list")}]}).encode() for c in curves]

    with (
        started("-c", EMPTY_APP) as (_, empty),
        started("-m", "trainrig", "serve", str(run), "port=0", "trainer.threads=1") as (pid, ours),
    ):
        (answer,) = json.loads(post(ours, bodies[0]))["predictions"]
        assert abs(answer["anomaly_score"] - predictor.predict(records[0])["anomaly_score"]) < 1e-4
        contenders = {
            "`trainrig serve`": lambda n: post(ours, bodies[n]),
            "`predict`": lambda n: predictor.predict(records[n]),
            "An empty FastAPI request": lambda n: post(empty, b"{}"),
        }
        seconds = {name: [] for name in contenders}
        for turn in range(turns):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                for place in range(turn * 20, turn * 20 + 20):
                    began = time.perf_counter()
                    contenders[name](place % len(curves))
                    seconds[name].append(time.perf_counter() - began)
        memory = []
        for count in range(1, requests + 1):
            post(ours, bodies[count % len(bodies)])
            if count % (requests // 10) == 0:
                memory.append(megabytes(pid))

    served, predicted, idle = medians = [statistics.median(times) for times in seconds.values()]
    rows = int(statistics.median(map(len, curves)))
    print(f"| One curve of about {rows} samples | Median |\n|---|---|")
    for name, median in zip(contenders, medians, strict=True):
        print(f"| {name} | {duration(median)} |")
    ratio = served / (predicted + idle)
    is_quick, is_level = served <= 2 * predicted + idle, max(memory) <= LEVEL * memory[0]
    print(
        f"\nThe server takes {ratio:.2f}x the sum of the other two. The target, twice `predict` "
        f"plus an empty request, is {'met' if is_quick else 'MISSED'}.\n"
        f"Its memory is {memory[0]:.0f} MB after {requests // 10:,} requests and {memory[-1]:.0f} "
        f"MB after {requests:,}: {'level' if is_level else 'NOT LEVEL'}."
    )
    return is_quick and is_level


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="a screw model, if not to train one")
    parser.add_argument("--turns", type=int, default=50, help="of 20 timed requests each")
    parser.add_argument("--requests", type=int, default=20_000, help="for the memory")
    given = parser.parse_args()
    print(describe_machine("torch", "fastapi", "uvicorn"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        run = given.run or train(Path(scratch, "run"))
        return int(not measure(run, given.turns, given.requests))


if __name__ == "__main__":
    sys.exit(main())

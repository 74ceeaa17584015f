"""The life of a deployed model, from its training to its replacement, with real processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from serving.client import metrics_in, serving
from support import infer, read_json, read_rows, run, train, write_rows
from trainrig.datasets.series.demo import write_demo
from trainrig.io.tables import read_table

GAIN = 1.2
"""The press gets a new force sensor, which reads this much more."""


def new_parts(count):
    """Synthetic parts as the line sends them after that, without ids, and what each really is."""
    write_demo(Path("later"), count, seed=1)
    for row in read_rows("later/parts.csv"):
        samples = pd.read_csv(f"later/curves/{row['id']}.csv")
        samples["force (kN)"] *= GAIN
        yield {"signal": samples.to_dict("list")}, row["result"]


def test_a_drift_is_seen_learned_from_the_log_and_mended_with_no_request_dropped(tmp_path):
    write_demo(Path("parts"), 160)
    old = train("data=parts", "normal={result:OK}", "report=false", to="old")
    parts, reviewed = list(new_parts(240)), []
    (live := tmp_path / "live").symlink_to(old)

    def send(some):
        """An operator looks at the parts, and notes each result under the id of its answer."""
        answers = server.predict([record for record, _ in some])["predictions"]
        reviewed.extend(
            {"id": a["id"], "result": r} for a, (_, r) in zip(answers, some, strict=True)
        )
        write_rows("feedback.csv", reviewed)
        return np.array([answer["is_anomaly"] for answer in answers])

    with serving(live, f"log={tmp_path / 'log'}", token="secret") as server:
        assert server.get("/drift")["found"] is None
        flags = send(parts[:160])
        drift = server.get("/drift")
        assert drift["found"]
        assert (drift["causes"][0]["name"], drift["causes"][0]["direction"]) == ("force", "higher")
        assert metrics_in(server)["flagged_share"] == pytest.approx(flags.mean())

        is_good = np.array([result == "OK" for _, result in parts])
        found = read_json(infer(old, "data=log", "feedback=feedback.csv") / "metrics.json")
        assert found["metrics"]["false_alarms"] == pytest.approx(flags[is_good[:160]].mean())
        assert found["metrics"]["false_alarms"] > 0.5

        learning = "data=log", "feedback=feedback.csv", "report=false"
        new = train(f"init_from={old}", *learning, to="new")
        flags = np.append(flags, send(parts[160:]))
        run("compare", old, new, *learning, "out=compared").ok()
        compared = read_json("compared/comparison.json")
        splits = read_json(new / "splits.json")
        is_unseen = np.array([row["id"] not in splits["train"] + splits["val"] for row in reviewed])
        assert 80 < compared["records"] == is_unseen.sum() < 160
        false_alarms = compared["pairs"][0]["metrics"]["false_alarms"]
        assert false_alarms["old"] == pytest.approx(flags[is_good & is_unseen].mean())
        assert (false_alarms["better"], false_alarms["new"] < 0.1) == ("new", True)

        good = parts[160 + np.flatnonzero((is_good & flags)[160:])[0]][0]
        before, is_over = server.get("/model")["digest"], threading.Event()
        answers = [[] for _ in range(8)]

        def client(own):
            while not is_over.is_set():
                own.append(server.predict([good])["predictions"][0])
            own.append(server.predict([good])["predictions"][0])

        with ThreadPoolExecutor(8) as clients:
            asking = clients.map(client, answers)
            try:
                server.command.wait_for(lambda: all(answers))
                live.unlink()
                live.symlink_to(new)
                assert server.reload()["digest"] != before
            finally:
                is_over.set()
        list(asking)  # A request that failed raises here.
        assert all(
            (own[0]["is_anomaly"], own[-1]["is_anomaly"]) == (True, False) for own in answers
        )

    answered = [row["id"] for row in reviewed] + [a["id"] for own in answers for a in own]
    assert sorted(read_table(Path("log"), ["id"]).ids) == sorted(answered)
    anew = train(*learning, "data_loader.args.length=16", to="anew")
    assert read_json(anew / "model/model.json")["recipe"]["inputs"] == ["signal"]

"""Files that are posted to a real server as they are."""

import json
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest

import trainrig
from serving.client import serving
from support import infer, read_rows, run, train


def posted(server, name, body):
    status, text = server.ask(f"/predict?file={quote(name)}", body)
    return status, json.loads(text)


def test_a_controllers_own_file_gets_the_score_of_infer_and_is_logged():
    random = np.random.default_rng(0)
    Path("parts").mkdir()
    for number in range(21):
        torque = np.linspace(0, 1, 20) + random.normal(0, 0.02, 20) + 3 * (number == 20)
        steps = [{"graph": {"torque values": half.tolist()}} for half in np.split(torque, 2)]
        file = Path("parts" if number < 20 else ".", f"cycle_{number}.json")
        file.write_text(json.dumps({"station": "A", "steps": steps}))
    trained = train("data=parts", "report=false")
    [expected] = read_rows(infer(trained, f"data={file}", "report=false") / "predictions.csv")

    with serving(trained.resolve(), f"log={Path.cwd() / 'log'}") as server:
        status, answer = posted(server, file.name, file.read_bytes())
        assert status == 200, answer
        [found] = answer["predictions"]
        assert (found["id"], found["is_anomaly"]) == ("cycle_20", True)
        assert found["anomaly_score"] == pytest.approx(float(expected["anomaly_score"]), rel=1e-5)
        assert "/predict?file=NAME" in server.ask("/predict", file.read_bytes())[1]
        for name in ("../cycle.json", "cycle.h5", "", "a\0.json"):
            status, answer = posted(server, name, file.read_bytes())
            assert (status, "a name with no folder" in answer["detail"]) == (422, True)
        status, answer = posted(server, "cut.json", file.read_bytes()[:50])
        assert (status, "cut.json" in answer["detail"], "/" in answer["detail"]) == (422, 1, 0)
    assert [json.loads(line)["id"] for f in Path("log").glob("[!.]*") for line in f.open()] == [
        "cycle_20"
    ]


def test_new_rows_need_no_id_in_a_file_a_frame_or_a_request():
    parts = pd.DataFrame({"part_id": [f"P{n}" for n in range(40)], "x": np.linspace(0, 1, 40)})
    parts.assign(y=3 * parts["x"] + 0.01).to_csv("parts.csv", index=False)
    trained = train("data=parts.csv", "target=y", "trainer.epochs=2", "report=false")
    Path("new.csv").write_text("x;y\n0,25;\n0,75;2\n")
    rows = read_rows(infer(trained, "data=new.csv", "report=false") / "predictions.csv")
    expected = pytest.approx([float(row["prediction"]) for row in rows], rel=1e-5)
    assert [row["id"] for row in rows] == ["0", "1"]
    frame = pd.DataFrame({"x": [0.25, 0.75]})
    assert trainrig.load_model(trained).predict(frame)["prediction"].tolist() == expected
    with serving(trained.resolve(), "max_records=2", f"log={Path.cwd() / 'log'}") as server:
        found = posted(server, "new.csv", Path("new.csv").read_bytes())[1]["predictions"]
        assert [row["prediction"] for row in found] == expected
        again = posted(server, "new.csv", b"x\n0.1\n0.2\n")[1]["predictions"]
        assert len({row["id"] for row in found + again}) == 4  # Feedback must tell them apart.
        assert posted(server, "parts.csv", Path("parts.csv").read_bytes())[0] == 413

    parts.assign(y=parts["x"].where(parts.index != 7)).to_csv("gap.csv", index=False)
    refusal = run("train", "data=gap.csv", "target=y").refused("the target 'y'", "on_error=skip")
    assert "fill_missing" not in refusal.err

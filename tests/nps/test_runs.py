"""Training and inference through the commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from nps.events import (
    TRUTH_FILES,
    as_file,
    assert_scikit_learn_agrees,
    event,
    inference_config,
    results_of,
    shuffle_rows,
    training_config,
    write_events,
)
from support import Command, read_json, read_rows, run, shared_data

PRESET, QUICK = "data_loader=nps_hits", ("report=false", "task.args.figures=false")
COLUMNS = "event_id,min_d,beta,x_c_0,x_c_1,object_ids,energy,time,col,row,cluster_type,truth_ids,"
COLUMNS += "trigger_logit,trigger_probability,is_triggered"
OWN_MODEL = """
import torch

class Mine(torch.nn.Module):
    def __init__(self, in_features=3, outputs=3):
        super().__init__()
        self.linear, self.outputs = torch.nn.Linear(in_features, 2), outputs

    def forward(self, x, pos, batch):
        assert batch.shape == (len(x),)
        beta, logit = self.linear(x).split(1, dim=1)
        return (pos, beta.sigmoid(), logit)[: self.outputs]
"""


def history(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def weights(run_dir):
    return safetensors.torch.load_file(Path(run_dir, "model", "weights.safetensors"))


def test_the_tutorials_file_trains_and_keeps_its_best_epoch(trained):
    folder, result = trained
    lines = history(folder)
    assert lines[-1]["train/loss"] < lines[0]["train/loss"] / 1.5
    assert (lines[19]["lr"], lines[20]["lr"], lines[0]["val/records"]) == (0.001, 0.0005, 8)
    best = min(line["val/loss"] for line in lines)
    assert read_json(folder / "run.json")["scores"]["val"]["metrics"]["loss"] == pytest.approx(best)
    assert "trainer.save_period" in result.err
    assert (folder / "report.html").read_text().count("<h2>Event ") == 4


def test_the_tutorials_file_infers_and_writes_upstreams_outputs(trained, simulated, tmp_path):
    config = inference_config(simulated, trained[0] / "model") | {"save_dir": "out"}
    config["report"]["num_det_plots"] = 2
    assert "8 of 40 events" in run("infer", "-c", as_file(tmp_path / "i.json", config)).ok().out
    (out,) = Path("out", "inference").iterdir()
    found, table = results_of(out)
    assert ",".join(table.columns) == COLUMNS
    assert_scikit_learn_agrees(found, table)
    assert (found["records"], found["num_events"], found["synthetic"]) == (8, 8, True)
    assert found["metrics"]["pairwise_f1"] == found["hit_metrics"]["f1"]
    assert found["metrics"]["trigger_roc_auc"] == found["trig_metrics"]["roc_auc"]
    assert found["baselines"]["dbscan"].keys() == found["metrics"].keys() - {"loss"}

    names = sorted(map(str, range(40)))
    drawn = [int(names[place]) for place in sorted(np.random.RandomState(0).permutation(40)[:8])]
    assert [int(row["id"]) for row in read_rows(out / "predictions.csv")] == drawn
    for id in drawn:
        rows, home = table[table.event_id == id], simulated / str(id)
        assert rows.truth_ids.tolist() == np.load(home / "cluster_index.npy").tolist()
        np.testing.assert_allclose(rows[["energy", "time"]], np.load(home / "hits.npy"), rtol=1e-6)
        np.testing.assert_array_equal(rows[["col", "row"]], np.load(home / "geometry.npy"))
    columns = read_json(out / "results.json")
    assert ",".join(columns) == COLUMNS
    np.testing.assert_allclose(np.array(list(columns.values())).T, table.astype(float), rtol=1e-6)
    assert len(read_json(out / "stats_summary.json")) == 6
    figures = {str(path.relative_to(out / "figures")) for path in out.rglob("*.png")}
    assert figures == {
        *(f"{name}_confusion_matrix.png" for name in ("trigger", "hit", "triggered_hit")),
        *(f"{n}_distribution.png" for n in ("beta", "min_distance", "object_size", "num_objects")),
        *(f"event_objects/000{number}.png" for number in (0, 1)),
    }


def test_with_no_split_every_event_is_scored_whatever_the_batch(trained, simulated, tmp_path):
    config = inference_config(simulated, "model_best.pth", validation_split=0)
    file = as_file(tmp_path / "i.json", config)
    for size in (1, 64):
        settings = f"data_loader.args.batch_size={size}", f"out={size}", *QUICK
        assert "40 of 40 events" in run("infer", "-c", file, "-m", trained[0], *settings).ok().out
    (alone, table), (together, other) = results_of(Path("1")), results_of(Path("64"))
    assert alone["metrics"] == pytest.approx(together["metrics"], rel=1e-5)
    assert alone["baselines"] == together["baselines"]
    ids = ["event_id", "truth_ids", "object_ids"]
    assert table[ids].equals(other[ids])
    counts = {
        row["id"]: (row["num_hits"], row["true_objects"]) for row in read_rows("1/predictions.csv")
    }
    assert [counts[id] for id in ("37", "38", "39")] == [("0", "0"), ("1", "1"), ("3", "0")]


def test_upstreams_checkpoint_is_refused_by_name(simulated, tmp_path):
    torch.save({"state_dict": {}}, "model_best.pth")
    file = as_file(tmp_path / "i.json", inference_config(simulated, "model_best.pth"))
    run("infer", "-c", file).refused("cannot load .pth", "Train again")


def test_a_model_alone_predicts_for_events_without_truth(trained, tmp_path):
    shutil.copytree(trained[0] / "model", "alone")
    new = write_events(tmp_path / "new", {"=1+1": event(), "b": event(energy=1e6), "c": event([])})
    for name in TRUTH_FILES:
        for path in new.glob(f"*/{name}"):
            path.unlink()
    settings = "run=alone", f"data={new}", "out=out", "task.args.figures=false"
    run("infer", *settings).refused("lacks cluster_index.npy", "labelled=false")
    result = run("infer", *settings, "data_loader.args.labelled=false").ok()
    assert "'energy', lies far outside the training range in 1 " in result.err
    found, table = results_of(Path("out"))
    assert (found["metrics"], found["num_events"], found["num_hits"]) == ({}, 3, 10)
    assert table.event_id.unique().tolist() == ["'=1+1", "b"]
    assert "truth_ids" not in table


def test_events_without_any_hit_are_scored(trained, tmp_path):
    empty = write_events(tmp_path / "empty", [event([])] * 2)
    result = run("infer", f"run={trained[0]}", f"data={empty}", "out=out", "report=false").ok()
    found, table = results_of(Path("out"))
    assert (found["num_events"], found["aggr_cm"], len(table)) == (2, [[0, 0], [0, 0]], 0)
    assert "Warning" not in result.err


def test_a_users_own_arch_is_called_with_scaled_hits(folder, tmp_path):
    Path("mine.py").write_text(OWN_MODEL)
    config = training_config(folder, epochs=1) | {"arch": {"module": "mine", "type": "Mine"}}
    config["data_loader"]["args"] |= {"validation_split": 0, "max_files": 4}
    file = as_file(tmp_path / "t.json", config)
    run("train", "-c", file, "model.args.outputs=2").refused("should return x_c (N, C)")
    run("train", "-c", file, "--lr", "0.5", "--bs", "2", "run_dir=run", "report=false").ok()
    (line,) = history("run")
    assert (line["lr"], line["step"], "val/loss" in line) == (0.5, 2, False)
    assert read_json("run/run.json")["best"]["monitor"] == "train/loss"

    run("infer", "run=run", f"data={folder}", "out=out", "trust=true", *QUICK).ok()
    found, table = results_of(Path("out"))
    assert found["num_events"] == 10
    np.testing.assert_allclose(table.x_c_0, 2 * table.col / 30 - 1, atol=1e-6)


def test_the_preset_names_the_cause_for_waveforms_and_pt_events(folder):
    waveforms = f"data_loader.args.data_dir={folder}", "data_loader.args.feature_mode=waveform"
    run("train", PRESET, *waveforms).refused("feature_mode", "holds waveforms")
    pt_events = f"data_loader.args.data_dir={shared_data('nps') / 'pt_events'}"
    run("train", PRESET, pt_events).refused("no trigger labels")
    run("train", PRESET, pt_events, "data_loader.args.source=torch").refused("no cluster_type")


def test_a_resumed_run_equals_an_unbroken_one(simulated, tmp_path):
    config = training_config(simulated, epochs=2, apply_downsample=True, mask_scale=0.1)
    config["data_loader"]["args"]["num_workers"] = 0
    settings = "-c", as_file(tmp_path / "t.json", config), "report=false"
    run("train", *settings, "run_dir=whole").ok()
    run("train", *settings, "run_dir=broken", "trainer.epochs=1").ok()
    run("train", "resume=broken", "trainer.epochs=2").ok()
    assert history("broken") == history("whole")
    torch.testing.assert_close(weights("broken"), weights("whole"), rtol=0, atol=0)


@pytest.mark.slow
def test_the_tutorials_files_run_unchanged_and_verify(simulated, tmp_path):
    run("train", "-c", as_file(tmp_path / "t.json", training_config(simulated))).ok()
    (folder,) = Path("saved", "vtp_hit").iterdir()
    run("infer", "-c", as_file(tmp_path / "i.json", inference_config(simulated, folder))).ok()
    (out,) = (folder / "inference").iterdir()
    assert 0 < len(list(out.glob("figures/event_objects/*.png"))) <= 8
    run("verify", out).ok()


@pytest.mark.slow
def test_two_ranks_match_one(simulated):
    settings = PRESET, f"data_loader.args.data_dir={simulated}", "trainer.epochs=2", "report=false"
    settings += "optimizer=sgd", "data_loader.args.batch_size=7"
    run("train", *settings, "run_dir=one").ok()
    run("train", *settings, "run_dir=two", "trainer.devices=2").ok()
    torch.testing.assert_close(weights("two"), weights("one"), rtol=1e-4, atol=1e-5)
    assert history("two")[-1] == pytest.approx(history("one")[-1], rel=1e-3)


@pytest.mark.slow
def test_the_preset_beats_dbscan_on_new_events_with_shuffled_rows():
    Command("train", PRESET, "run_dir=run", "report=false").finish(1000).ok()
    run("demo", "nps", "new", "--records", 2000, "--seed", 2).ok()
    shuffle_rows(Path("new"))
    run("infer", "run=run", "data=new", "out=out", *QUICK).ok()
    found = read_json("out/metrics.json")
    for name, least in {"pairwise_f1": 0.975, "trigger_roc_auc": 0.995}.items():
        assert found["metrics"][name] >= least
        assert found["metrics"][name] > found["baselines"]["dbscan"][name] > 0.95


def test_relative_paths_are_stored_absolute_and_resume_from_another_folder(tmp_path):
    write_events(tmp_path / "events", [event()] * 3)
    paths = "data_loader.args.paths=[events/0,events/2]", "data_loader.args.validation_split=0"
    run("train", PRESET, *paths, *QUICK, "trainer.epochs=1", "run_dir=run").ok()
    run("train", "resume=../run", "trainer.epochs=2", cwd=tmp_path / "events").ok()
    assert read_json("run/splits.json")["train"] == [0, 2]


def test_a_general_model_is_refused_for_not_suiting_the_task(tmp_path):
    write_events(tmp_path / "data", [event()] * 3)
    run("train", PRESET, "model=mlp").refused("MLP", "ObjectCondensation", "preset")

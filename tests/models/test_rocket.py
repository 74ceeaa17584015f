"""The series model, on synthetic curves whose right answers are known by construction."""

import re

import numpy as np
import pytest
import torch
import yaml
from sklearn.feature_selection import f_classif
from sklearn.linear_model import Ridge

from support import infer, read_json, read_rows, run, shared_data, train, weights, write_rows
from trainrig import load_model
from trainrig.models import ridge, rocket
from trainrig.models.kernels import kernel_banks, shapelet_banks, smoothed, with_changes

STEPS = 40
SMALL = ("model.args.kernels=512", "data_loader.args.validation_split=0")


def write_curves(folder, count=120, seed=0):
    """A bump or a dip in channel b gives `kind`. `either` also needs the column `line`."""
    folder.mkdir()
    random, samples, records = np.random.RandomState(seed), [], []
    for id in range(count):
        is_bump, line, setting = id % 2, id // 2 % 2, random.uniform(-1, 1)
        height, along = random.uniform(2, 4), np.arange(STEPS) - random.uniform(10, 30)
        a, b = 0.1 * random.randn(2, STEPS)
        b += (2 * is_bump - 1) * height * np.exp(-(along**2) / 8)
        samples += [{"id": id, "a": x, "b": y} for x, y in zip(a, b, strict=True)]
        records.append(
            {
                "id": id,
                "line": ("east", "west")[line],
                "setting": "" if id == 5 else setting,
                "kind": ("dip", "bump")[is_bump],
                "either": ("same", "other")[is_bump ^ line],
                "load": 100 + 10 * height + 5 * setting,
                "split": "test" if id >= count * 2 // 3 else "train",
            }
        )
    write_rows(folder / "samples.csv", samples)
    write_rows(folder / "records.csv", records)
    return folder


def command(folder, target, *more):
    task = "regression" if target == "load" else "classification"
    data = [f"data_loader.args.data_dir={folder}", f"data_loader.args.target={target}"]
    return ["data_loader=series", *data, f"task={task}", "report=false", *more]


def scores(trained):
    return read_json(trained / "run.json")["scores"]["test"]["metrics"]


@pytest.fixture(scope="module")
def curves(tmp_path_factory):
    return write_curves(tmp_path_factory.mktemp("rocket") / "curves")


@pytest.fixture(scope="module")
def joined(curves):
    inputs = "data_loader.args.inputs=[signal,line,setting]"
    return train(*command(curves, "either", inputs), to=curves.parent / "joined")


def test_the_default_for_series_finds_a_bump_wherever_it_lies_and_trains_on_every_record(curves):
    result = run("train", *command(curves, "kind", "run_dir=run")).ok()
    record = read_json("run/run.json")
    assert record["scores"]["test"]["metrics"]["accuracy"] == 1
    assert record["scores"]["test"]["metrics"]["loss"] < 0.05
    assert record["data"]["records"]["train"] == 80
    assert "model.type=Rocket" in result.out
    assert "Leave-one-out on the training records: accuracy 100%" in result.out


def test_leave_one_out_is_not_flattered_by_copies_of_curves_with_random_labels():
    random = np.random.RandomState(0)
    values, labels = random.randn(90, 12).round(3), random.choice(["p", "q"], 90)
    sources = [*range(90), *np.repeat(range(40, 80), 3)]
    write_rows(
        "copied.csv",
        [
            {"id": id, "x": x, "kind": labels[n], "split": "train" if n < 80 else "test"}
            for id, n in enumerate(sources)
            for x in values[n]
        ],
    )
    said = run("train", *command("copied.csv", "kind", *SMALL)).ok().out
    # With the copies counted, four in five records would be right for certain.
    assert float(re.search(r"Leave-one-out .* accuracy ([\d.]+)%", said)[1]) < 72


def test_a_class_that_needs_both_the_curve_and_a_column_is_learned(joined):
    assert scores(joined)["accuracy"] > 0.9


def test_a_number_is_predicted_from_the_curve_and_a_column_and_never_wildly(curves):
    inputs = "data_loader.args.inputs=[signal,setting]"
    trained = train(*command(curves, "load", inputs, "model.args.kernels=4096", SMALL[1]))
    assert scores(trained)["rmse"] < 2  # The curve alone leaves 5 / sqrt(3) = 2.9.
    huge = {"signal": 1000 * np.random.RandomState(0).randn(STEPS, 2), "setting": 0.0}
    assert 65 < load_model(trained).predict(huge)["prediction"][0] < 195  # Loads are 115 to 145.


def test_a_record_gets_the_same_answer_alone_and_with_an_empty_cell_or_a_new_category(joined):
    predictor, random = load_model(joined), np.random.RandomState(0)
    records = [
        {"signal": random.randn(STEPS, 2), "line": line, "setting": setting}
        for line, setting in [("east", 0.5), ("north", np.nan), ("", 0.0)]
    ]
    together = predictor.predict(records)["probability_same"]
    alone = [predictor.predict(record)["probability_same"][0] for record in records]
    assert np.isfinite(together).all()
    np.testing.assert_allclose(together, alone, atol=1e-5)


def test_the_stored_config_repeats_the_run_without_the_rules(joined):
    assert yaml.safe_load((joined / "config.yaml").read_text())["model"]["type"] == "Rocket"
    assert "auto" not in run("train", "-c", joined / "config.yaml", "run_dir=again").ok().out
    assert weights("again") == weights(joined)


@pytest.mark.parametrize("judges", [None, 20])
@pytest.mark.parametrize("way", ["solve", "solve_in_parts"])
def test_the_ridge_solution_and_its_leave_one_out_errors_are_those_of_refitting(way, judges):
    random = np.random.RandomState(0)
    x, y = (random.randn(30, 12) + 1).astype("f4") / 3, random.randn(30, 2)
    y -= y.mean(axis=0)
    features, targets = torch.tensor(x), torch.tensor(y)
    if way == "solve":
        found = ridge.solve(features, targets, [0.3], judges)
    else:
        found = ridge.solve_in_parts(
            zip(features.split(20), targets.split(20), strict=True), [0.3], judges
        )
    whole = Ridge(0.3).fit(x, y)
    np.testing.assert_allclose(found.weight.T, whole.coef_, atol=1e-4)
    np.testing.assert_allclose(found.bias, whole.intercept_, atol=1e-4)
    for record in (0, 7, 19):
        others = np.arange(30) != record
        error = y[record] - Ridge(0.3).fit(x[others], y[others]).predict(x[[record]])[0]
        np.testing.assert_allclose(found.residuals[record], error, atol=1e-3)


def test_relevance_follows_the_f_ratio_of_an_analysis_of_variance():
    random, labels = np.random.RandomState(0), np.arange(3000) % 3
    x = random.randn(3000, 4) + labels[:, None] * [0, 0.3, 0.6, 1.2]
    factors = ridge.relevance(torch.tensor(x).float(), torch.eye(3).double()[labels]).numpy()
    ratios = f_classif(x, labels)[0]
    np.testing.assert_allclose(
        factors[1:] ** 2 / factors[3] ** 2, ratios[1:] / ratios[3], rtol=0.05
    )
    assert 0 < factors[0] < factors[1] / 4
    assert (x * factors).var(axis=0).sum() == pytest.approx(x.var(axis=0).sum(), rel=1e-4)


def test_relevance_finds_a_few_features_among_many_and_does_not_flatter_its_errors():
    torch.manual_seed(0)
    x = torch.randn(600, 3000) / 3000**0.5
    y = x[:, :3].sum(dim=1, keepdim=True).double() * 1000**0.5
    y -= y[:200].mean()
    plain = ridge.solve(x[:200], y[:200], ridge.PENALTIES)
    found = ridge.solve_by_relevance(x[:200], y[:200], prefer_small=False)
    before, after = ((x[200:].double() @ s.weight + s.bias - y[200:]).var() for s in (plain, found))
    assert after < 0.5 * before
    noise = torch.randn(200, 1).double()
    found = ridge.solve_by_relevance(x[:200], noise - noise.mean(), prefer_small=True)
    assert found.error > 0.9 * noise.var()


@pytest.mark.parametrize("records", [1, 2, 5])
@pytest.mark.parametrize("varies", [False, True])
def test_a_solution_by_relevance_stands_very_few_records_and_one_class(records, varies):
    torch.manual_seed(0)
    x, y = torch.randn(records, 50) / 7, varies * torch.randn(records, 2).double()
    y -= y.mean(dim=0)
    found = ridge.solve_by_relevance(x, y, prefer_small=True)
    assert found.residuals.isfinite().all()
    assert (x.double() @ found.weight + found.bias - y).norm() <= y.norm() + 1e-9


def test_a_shapelet_gives_its_distance_from_the_nearest_window_and_holds_no_true_values():
    torch.manual_seed(0)
    series = torch.randn(5, 1, 30)
    bank = shapelet_banks(192, 21, channels=1, steps=30, most_positions=30, whitened=True)[0]
    bank.fit(with_changes(series))
    padded = np.pad(float(bank.mixing[0, 0, 0]) * series[:, 0].numpy(), [(0, 0), (10, 10)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 21, axis=1)
    level = 2
    shapelets = bank.shapelets[level, 0].numpy()
    squares = ((windows[:, :, None] - shapelets) ** 2).sum(axis=3).min(axis=1)
    found = bank(with_changes(series))[:, level, :32]
    np.testing.assert_allclose((found**2 - 1) * bank.units[0, level, 0], squares, rtol=1e-3)
    assert squares.min() > 0.1


def test_whitening_makes_the_details_of_a_random_walk_as_strong_as_its_slopes():
    torch.manual_seed(0)
    series = with_changes(torch.randn(32, 1, 400).cumsum(dim=2))
    bank = kernel_banks("swing", 1024, channels=1, steps=400, most_positions=400, whitened=True)[0]
    bank.fit(series)
    windows = np.lib.stride_tricks.sliding_window_view(series[:, 0].numpy(), 9, axis=1)
    swings = (windows - windows.mean(axis=2, keepdims=True)).reshape(-1, 9)
    plain, white = (np.linalg.eigvalsh(np.cov(w.numpy() @ swings.T)) for w in bank.whitening[:2])
    assert plain[-1] / plain[1] > 25
    assert white[-1] / white[1] < 1.3


def test_kernels_on_levels_read_each_of_many_channels():
    torch.manual_seed(0)
    banks = kernel_banks("level", 256, channels=12, steps=20, most_positions=20, whitened=True)
    for bank in banks:
        bank.fit(with_changes(torch.randn(8, 12, 20)))
    assert torch.cat([bank.mixing for bank in banks]).abs().sum(dim=(0, 1))[:12].all()


def test_the_discriminant_finds_a_class_that_least_squares_masks():
    """Three classes lie on a line, so the middle one's output is hardly ever the largest."""
    random = np.random.default_rng(0)
    classes = np.arange(600) % 3
    x, targets = classes[:, None] + random.normal(0, 0.2, (600, 1)), np.eye(3)[classes]
    outputs = torch.from_numpy(Ridge().fit(x, targets).predict(x))
    targets[::50] = np.nan
    rule, found = ridge.discriminant(outputs, torch.from_numpy(targets))
    assert np.mean(outputs.argmax(dim=1).numpy() == classes) < 0.8
    for logits in (found, outputs.float() @ rule[:-1] + rule[-1]):
        assert np.mean(logits.argmax(dim=1).numpy() == classes) > 0.95


@pytest.mark.parametrize("records", [1, 3, 400])
def test_the_discriminant_does_not_learn_noise_or_fail_on_few_records(records):
    torch.manual_seed(0)
    targets = torch.eye(40).double()[torch.arange(records) % 40]
    outputs = 0.02 * targets + torch.randn(records, 40)
    rule, found = ridge.discriminant(outputs, targets)
    assert rule.isfinite().all()
    assert (found.argmax(dim=1) == targets.argmax(dim=1)).sum() <= 3 + records / 20


def test_smoothing_level_by_level_is_a_triangular_average():
    spike = torch.eye(15)[None, 7:8]
    triangle = np.array([0, 0, 0, 0, 1, 2, 3, 4, 3, 2, 1, 0, 0, 0, 0]) / 16
    np.testing.assert_allclose(smoothed(smoothed(spike, 0), 1)[0, 0], triangle)


def test_shape_features_of_windows_inside_a_curve_ignore_its_offset():
    torch.manual_seed(0)
    series = torch.randn(6, 2, 50).cumsum(dim=2)
    bank = kernel_banks("shape", 256, channels=2, steps=50, most_positions=50, whitened=True)[0]
    bank.fit(with_changes(series))
    features, shifted = (bank(with_changes(series + up))[..., 64:128] for up in (0, 5))
    assert features.std(dim=0).mean() > 0.01
    torch.testing.assert_close(shifted, features, atol=1e-2, rtol=1e-3)


@pytest.mark.slow
def test_more_records_than_fit_in_memory_are_solved_in_parts(tmp_path):
    folder = write_curves(tmp_path / "many", count=rocket.MOST_IN_MEMORY * 3 // 2 + 300)
    assert scores(train(*command(folder, "kind", *SMALL)))["accuracy"] > 0.99


@pytest.mark.slow
def test_fine_tuning_corrects_the_head_for_a_shifted_target(curves, tmp_path):
    first = train(*command(curves, "load", *SMALL), to="first")
    shifted = write_curves(tmp_path / "shifted", seed=1)
    rows = read_rows(shifted / "records.csv")
    write_rows(shifted / "records.csv", [r | {"load": float(r["load"]) + 50} for r in rows])
    tuned = train(f"init_from={first}", f"data_loader.args.data_dir={shifted}")
    assert read_json(tuned / "run.json")["scores_before"]["test"]["rmse"] > 45
    assert scores(tuned)["rmse"] < 4.5


@pytest.mark.slow
@pytest.mark.parametrize("steps", [(), ("trainer.epochs=3",)], ids=["solved", "trained"])
def test_two_ranks_predict_as_one_does(curves, steps):
    arguments = command(curves, "load", *SMALL, "trainer.threads=1", *steps)
    runs = [train(*arguments, f"trainer.devices={n}", to=f"on{n}") for n in (1, 2)]
    one, two = (read_rows(infer(r, to=f"{r}_out") / "predictions.csv") for r in runs)
    for first, second in zip(one, two, strict=True):
        assert float(first["prediction"]) == pytest.approx(float(second["prediction"]), abs=1e-3)


@pytest.mark.slow
def test_a_trained_head_resumes_exactly(curves):
    arguments = command(curves, "load", *SMALL, "lr_scheduler=none")
    whole = train(*arguments, "trainer.epochs=4", to="whole")
    part = train(*arguments, "trainer.epochs=2", to="part")
    assert weights(part) != weights(whole)
    run("train", f"resume={part}", "trainer.epochs=4").ok()
    assert weights(part) == weights(whole)


@pytest.mark.slow
def test_it_exports_to_onnx(joined):
    """`export` writes the graph only if onnxruntime agrees with the model."""
    run("export", joined).ok()
    assert list(joined.rglob("*.onnx"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_it_exports_where_the_curves_are_nearly_identical(seed):
    said = run("export", train(*command(shared_data("ucr") / "Wine", "label", f"seed={seed}"))).ok()
    assert float(re.search(r"to a relative (\S+),", said.out)[1]) < 1e-3


@pytest.mark.slow
def test_a_class_and_a_number_are_solved_together(curves):
    targets = ("data_loader.args.target=[kind,load]", "task=multi")
    folder = f"data_loader.args.data_dir={curves}"
    found = scores(train("data_loader=series", folder, *targets, *SMALL, "report=false"))
    assert found["accuracy_kind"] == 1
    assert found["rmse_load"] < 4.5  # Without `setting`, 2.9 is left. The mean leaves 6.4.


@pytest.mark.slow
def test_real_series_in_a_croissant_folder_are_classified_and_verified():
    data = [f"data_dir={shared_data('gunpoint')}", "view=series", "inputs=[signal]", "target=label"]
    arguments = [f"data_loader.args.{argument}" for argument in data]
    trained = train(
        "data_loader=croissant", "model=auto", "task=classification", *arguments, "report=false"
    )
    assert scores(trained)["accuracy"] > 0.97
    run("verify", trained).ok()

"""Test scores and processor time of `model=auto` and of LightGBM, on real and synthetic tables."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.metrics import accuracy_score, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import KFold, StratifiedKFold

from measure import describe_machine
from training_runs import (
    SHARED_DATA,
    metrics_on_test,
    predictions,
    print_header,
    print_row,
    print_targets,
    read_json,
    seconds_of,
    train,
)

TABLES = ["housing", "titanic", "diabetes", "wine", "breast_cancer"]
SYNTHETIC = {
    f"synthetic_{kind}_{rows}": (kind == "classes", rows)
    for kind in ("numbers", "classes")
    for rows in (3000, 20_000)
}
FOLDS, LEAVES = 5, (7, 31, 127)
METRICS = {"accuracy": accuracy_score, "roc_auc": roc_auc_score, "rmse": root_mean_squared_error}
AUTO = ("data_loader=table", "model=auto")


def boosted(table: pd.DataFrame, target: str, run: Path, metric: str) -> tuple[float, float]:
    """Return LightGBM's test score and seconds, on the splits of `run`.

    The validation records stop it early and choose among `LEAVES`.
    """
    inputs = table.drop(columns=[target, "split"], errors="ignore")
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    rows = read_json(run / "splits.json")
    parts = {split: (inputs.iloc[at], table[target].iloc[at]) for split, at in rows.items()}
    kind = lightgbm.LGBMRegressor if metric == "rmse" else lightgbm.LGBMClassifier
    started = time.process_time()
    models = [
        kind(n_estimators=10_000, learning_rate=0.03, num_leaves=leaves, n_jobs=1, verbose=-1).fit(
            *parts["train"],
            eval_X=parts["val"][0],
            eval_y=parts["val"][1],
            callbacks=[lightgbm.early_stopping(100, verbose=False)],
        )
        for leaves in LEAVES
    ]
    best = min(models, key=lambda model: min(model.best_score_["valid_0"].values()))
    inputs, true = parts["test"]
    predicted = best.predict_proba(inputs)[:, 1] if metric == "roc_auc" else best.predict(inputs)
    return METRICS[metric](true, predicted), time.process_time() - started


def housing(scratch: Path) -> dict[str, bool]:
    file, target, run = SHARED_DATA / "housing/housing.csv", "median_house_value", scratch / "run"
    seconds = train(run, f"data={file}", f"target={target}", "task.args.coverage=0.9")
    rmse = metrics_on_test(run)["rmse"]
    peer, peer_seconds = boosted(pd.read_csv(file), target, run, "rmse")
    start_up = seconds_of("-c", f"import lightgbm, pandas; pandas.read_csv({str(file)!r})")
    scores = [f"{rmse:,.0f}", f"{peer:,.0f}"]
    print_row("housing", "RMSE", *scores, f"{seconds:.0f} s", f"{peer_seconds:.1f} s")
    ratio = seconds / (start_up + peer_seconds)

    test, validation = (predictions(run, f"split={split}") for split in ("test", "val"))
    is_inside = test["target"].between(test["prediction_low"], test["prediction_high"])
    by_fifth = is_inside.groupby(pd.qcut(test["prediction"], 5), observed=True).mean()
    width = (test["prediction_high"] - test["prediction_low"]).mean()
    even = 2 * (validation["prediction"] - validation["target"]).abs().quantile(0.9)
    shares = ", ".join(f"{share:.1%}" for share in by_fifth)
    return {
        "Housing's RMSE at most 44,800": rmse <= 44_800,
        f"Housing takes {ratio:.1f} times LightGBM's whole script, at most 4": ratio <= 4,
        f"Its 90% intervals cover {is_inside.mean():.1%}, within 2 points": (
            0.88 <= is_inside.mean() <= 0.92
        ),
        f"By fifth of the prediction they cover {shares}, at least 85%": by_fifth.min() >= 0.85,
        f"They are {width:,.0f} wide, and one width for all is {even:,.0f}": width < even,
    }


def business_table(rows: int, has_classes: bool, seed: int) -> pd.DataFrame:
    """Return a synthetic table with step effects, mostly-zero amounts and 40 branches."""
    random = np.random.default_rng(seed)
    age, hours, noise = (
        random.integers(17, 90, rows),
        random.normal(40, 12, rows),
        random.random(rows),
    )
    gain, loss = (random.lognormal(7, 1.2, rows) * (random.random(rows) < s) for s in (0.1, 0.06))
    branch = random.choice(40, rows, p=(shares := 1 / np.arange(3, 43)) / shares.sum())
    effect = (
        random.normal(0, 0.8, 40)[branch]
        + 1.2 * (age > 30)
        - 0.9 * (age > 64)
        + 2.5 * (gain > 2000)
        - 1.5 * ((loss > 800) & (loss < 1500))
        + 1.0 * ((hours > 45) & (branch % 3 == 0))
    )
    target = effect + random.normal(0, 0.5, rows)
    if has_classes:
        target = (1.5 * effect + random.logistic(size=rows) > 3).astype(int)
    columns = {"age": age, "hours": hours, "noise": noise, "gain": gain, "loss": loss}
    marks = np.where(np.arange(rows) % 3, "train", "test")
    named = np.char.add("branch ", branch.astype(str))
    return pd.DataFrame(columns).round(2).assign(branch=named, target=target, split=marks)


def synthetic(name: str, scratch: Path, seed: int) -> dict[str, bool]:
    (has_classes, rows), file, run = SYNTHETIC[name], scratch / "table.csv", scratch / "run"
    table = business_table(rows, has_classes, seed)
    table.to_csv(file, index=False)
    task, metric = ("classification", "roc_auc") if has_classes else ("regression", "rmse")
    data = [f"data_loader.args.data_dir={file}", "data_loader.args.target=target", f"task={task}"]
    seconds = train(run, *AUTO, *data, "report=false")
    ours, (peer, peer_seconds) = metrics_on_test(run)[metric], boosted(table, "target", run, metric)
    title = "AUROC" if has_classes else "RMSE"
    print_row(
        name, title, f"{ours:.4f}", f"{peer:.4f}", f"{seconds:.0f} s", f"{peer_seconds:.1f} s"
    )
    return {f"{name} no worse than LightGBM": ours >= peer if has_classes else ours <= peer}


def small_table(name: str) -> pd.DataFrame:
    if name != "titanic":
        return getattr(datasets, f"load_{name}")(as_frame=True).frame
    table = pd.read_csv(SHARED_DATA / "croissant/titanic/data/titanic.csv", na_values="?")
    known_on_board = ["pclass", "sex", "age", "sibsp", "parch", "fare", "embarked"]
    return table[known_on_board].assign(target=table["survived"])


def in_folds(name: str, scratch: Path) -> dict[str, bool]:
    """Each fold is tested on in turn. The validation records come from the other folds."""
    table, has_classes = small_table(name), name != "diabetes"
    splitter = (StratifiedKFold if has_classes else KFold)(FOLDS, shuffle=True, random_state=0)
    files = [scratch / f"fold{fold}.csv" for fold in range(FOLDS)]
    for file, (_, test) in zip(files, splitter.split(table, table["target"]), strict=True):
        marks = np.where(np.isin(np.arange(len(table)), test), "test", "train")
        table.assign(split=marks).to_csv(file, index=False)
    task, metric = ("classification", "accuracy") if has_classes else ("regression", "rmse")
    data = [
        f"data_loader.args.data_dir={','.join(map(str, files))}",
        "data_loader.args.target=target",
    ]
    seconds = train(scratch / "sweep", "-m", *AUTO, *data, f"task={task}", "report=false")
    runs = [scratch / "sweep" / str(fold) for fold in range(FOLDS)]
    ours = np.array([metrics_on_test(run)[metric] for run in runs])
    peers, times = np.array([boosted(table, "target", run, metric) for run in runs]).T
    digits = 3 if has_classes else 1
    scores = [f"{s.mean():.{digits}f} ± {s.std(ddof=1):.{digits}f}" for s in (ours, peers)]
    title = "Accuracy" if has_classes else "RMSE"
    print_row(name, title, *scores, f"{seconds / FOLDS:.0f} s", f"{times.mean():.1f} s")
    behind = (peers - ours).mean() * (1 if has_classes else -1)
    return {f"{name} within the spread of LightGBM's folds": behind <= peers.std(ddof=1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of {', '.join([*TABLES, *SYNTHETIC])}")
    parser.add_argument("--seed", type=int, default=100, help="of the synthetic tables")
    given = parser.parse_args()
    print(f"{describe_machine('torch', 'lightgbm')}\n")
    print_header("Table", "Score", "trainrig", "LightGBM", "trainrig's time", "Its time")
    targets = {}
    for name in given.tables or [*TABLES, *SYNTHETIC]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if name in SYNTHETIC:
                targets |= synthetic(name, folder, given.seed)
            else:
                targets |= housing(folder) if name == "housing" else in_folds(name, folder)
    return print_targets(targets)


if __name__ == "__main__":
    sys.exit(main())

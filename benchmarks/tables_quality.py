"""Test scores and processor time of `model=auto` and of LightGBM, on real tables."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.metrics import accuracy_score, root_mean_squared_error
from sklearn.model_selection import KFold, StratifiedKFold

from measure import describe_machine
from training_runs import (
    SHARED_DATA,
    metrics_on_test,
    print_header,
    print_row,
    print_targets,
    read_json,
    train,
)

TABLES = ["housing", "titanic", "diabetes", "wine", "breast_cancer"]
FOLDS, LEAVES = 5, (7, 31, 127)
AUTO = ("data_loader=table", "model=auto")


def boosted(table: pd.DataFrame, target: str, run: Path, has_classes: bool) -> tuple[float, float]:
    """Return LightGBM's test score and seconds, on the splits of `run`.

    The validation records stop it early and choose among `LEAVES`.
    """
    inputs = table.drop(columns=[target, "split"], errors="ignore")
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    rows = read_json(run / "splits.json")
    parts = {split: (inputs.iloc[at], table[target].iloc[at]) for split, at in rows.items()}
    kind = lightgbm.LGBMClassifier if has_classes else lightgbm.LGBMRegressor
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
    score = accuracy_score if has_classes else root_mean_squared_error
    return score(parts["test"][1], best.predict(parts["test"][0])), time.process_time() - started


def housing(scratch: Path) -> dict[str, bool]:
    file, target, run = SHARED_DATA / "housing/housing.csv", "median_house_value", scratch / "run"
    data = [f"data_loader.args.data_dir={file}", f"data_loader.args.target={target}"]
    seconds = train(run, *AUTO, *data, "task.args.coverage=0.9")
    metrics, (peer, peer_seconds) = (
        metrics_on_test(run),
        boosted(pd.read_csv(file), target, run, False),
    )
    scores = [f"{metrics['rmse']:,.0f}", f"{peer:,.0f}"]
    print_row("housing", "RMSE", *scores, f"{seconds:.0f} s", f"{peer_seconds:.1f} s")
    covered = f"Intervals at 0.9 cover {metrics['coverage']:.1%} of housing's test rows"
    return {
        "Housing within 1% of LightGBM": metrics["rmse"] <= 1.01 * peer,
        "Housing in under 400 s": seconds < 400,
        f"{covered}, and should cover 88% to 92%": 0.88 <= metrics["coverage"] <= 0.92,
    }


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
    peers, times = np.array([boosted(table, "target", run, has_classes) for run in runs]).T
    digits = 3 if has_classes else 1
    scores = [f"{s.mean():.{digits}f} ± {s.std(ddof=1):.{digits}f}" for s in (ours, peers)]
    title = "Accuracy" if has_classes else "RMSE"
    print_row(name, title, *scores, f"{seconds / FOLDS:.0f} s", f"{times.mean():.1f} s")
    behind = (peers - ours).mean() * (1 if has_classes else -1)
    return {f"{name} within the spread of LightGBM's folds": behind <= peers.std(ddof=1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of {', '.join(TABLES)}")
    names = parser.parse_args().tables or TABLES
    print(f"{describe_machine('torch', 'lightgbm')}\n")
    print_header("Table", "Score", "trainrig", "LightGBM", "trainrig's time", "Its time")
    targets = {}
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            targets |= housing(folder) if name == "housing" else in_folds(name, folder)
    return print_targets(targets)


if __name__ == "__main__":
    sys.exit(main())

"""An id, a label or a name may hold any character, and is still only text."""

import re

import pandas as pd

from support import read_rows, run

CLEAR, TITLE = "\x1b[2J", "\x1b]0;x\x07"
OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def write_table(path, rows):
    """Parquet keeps a carriage return, which a CSV file gives as a line feed."""
    pd.DataFrame(rows).to_parquet(path)


def test_control_characters_keep_one_row_per_record_and_never_reach_the_terminal():
    ids = [
        f"a{mark}b{n}" for n, mark in enumerate(["\r", "\n", "\r\n", CLEAR, "\x9b", "\u202e"] * 3)
    ]
    labels, name = ["x\ry", f"z{TITLE}"], f"size{CLEAR} in mm"
    rows = [{"id": id, name: n % 2 + n / 99, "y": labels[n % 2]} for n, id in enumerate(ids)]
    write_table("a.parquet", rows)
    write_table("large.parquet", [row | {name: 1e6} for row in rows])
    write_table("twice.parquet", [rows[0] | {"id": f"a\r{CLEAR}b"}] * 2)
    data = ["data_loader=table", "data_loader.args.target=y", "task=classification", "model=mlp"]
    results = [
        run("check", *data, "data_loader.args.data_dir=a.parquet").ok(),
        run(
            "train", *data, "data_loader.args.data_dir=a.parquet", "trainer.epochs=1", "run_dir=r"
        ).ok(),
        run("infer", "run=r", "data=large.parquet", "report=false", "out=out").ok(),
        run("infer", "run=r", "data=twice.parquet").refused(r"a\r\x1b[2Jb"),
    ]
    for result in results:
        assert not OBEYED.search(result.out + result.err)
    assert r"size\x1b[2J in mm" in results[0].out
    assert r"size\x1b[2J in mm" in results[2].err
    written = read_rows("out/predictions.csv")
    assert sorted((row["id"], row["target"]) for row in written) == sorted(
        (row["id"], row["y"]) for row in rows
    )

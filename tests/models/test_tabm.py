"""The table model, on synthetic tables whose right answers are known by construction."""

import numpy as np
import pytest
import safetensors.torch
import torch

from support import Command, capped, infer, read_json, read_rows, run, train, weights, write_rows
from trainrig.models.columns import Columns

EFFECTS = {"red": -2.0, "green": 0.0, "blue": 2.0}


def write_table(path, count=600):
    """`y` has a step in `x`, an effect for each colour, and 3 more where `gap` is empty.

    The colours' column is called `default`, as is an entry of `scaling`.
    """
    random = np.random.RandomState(0)
    rows = []
    for row in range(count):
        x, colour, is_empty = random.uniform(-1, 1), random.choice([*EFFECTS]), row % 5 == 0
        rows.append(
            {
                "x": x,
                "gap": "" if is_empty else random.randn(),
                "default": colour,
                "constant": 0.1,
                "y": 2 * (x > 0.3) + EFFECTS[colour] + 3 * is_empty,
                "split": "test" if row % 4 == 1 else "train",
            }
        )
    write_rows(path, rows)
    return path


def command(table, *more):
    data = [f"data_loader.args.data_dir={table}", "data_loader.args.target=y"]
    return ["data_loader=table", "model=auto", *data, "report=false", *more]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("tabm") / "table.csv")


@pytest.fixture(scope="module")
def trained(table):
    return train(*command(table, "trainer.epochs=60"), to=table.parent / "run")


def test_steps_categories_and_empty_cells_are_learned(trained):
    assert read_json(trained / "run.json")["scores"]["test"]["metrics"]["mae"] < 0.3


def test_new_data_may_have_any_cell_empty_and_categories_never_seen(trained):
    usual = {"x": -0.5, "gap": 0, "default": "green", "constant": 0.1}
    changes = [{}, {"default": "pink"}, {"default": ""}, {"x": ""}, {"constant": 0.2}, {"gap": 1e9}]
    write_rows("new.csv", [usual | change for change in changes])
    rows = read_rows(infer(trained, "data=new.csv") / "predictions.csv")
    assert "never saw ((empty), pink)" in " ".join(read_json("out/run.json")["warnings"])
    plain, pink, blank, no_x, other_constant, huge = (float(row["prediction"]) for row in rows)
    assert pink == blank
    assert EFFECTS["red"] < pink < EFFECTS["blue"]
    assert [plain, no_x] == pytest.approx([0, 0], abs=0.4)  # The median of x is below the step.
    assert other_constant == pytest.approx(plain, abs=0.1)
    assert abs(huge) < 1


class OneTable:
    def __init__(self, rows):
        self.table, self.count = torch.tensor(rows, dtype=torch.float32), len(rows)

    def inputs(self, at):
        yield [self.table[at]]


def test_ramps_lie_between_the_training_quantiles_and_an_empty_cell_is_the_median():
    columns = Columns([0], bins=2, most_categories=1)
    columns.fit(OneTable([[0], [1], [2], [6], [10], [np.nan]]))
    numbers, is_empty = columns.numbers(torch.tensor([[-5], [1], [np.nan], [8], [99]]))
    assert is_empty[:, 0].tolist() == [0, 0, 1, 0, 0]
    assert columns.ramps(numbers)[:, 0].tolist() == [[-1, -1], [0, -1], [1, -1], [1, 0.5], [1, 1]]


def test_rare_categories_share_the_row_of_unseen_ones_in_their_own_column():
    columns = Columns([4, 2], bins=2, most_categories=2)
    first = [0] * 2 + [1] * 1 + [2] * 4 + [3] * 3
    columns.fit(OneTable([[code, row % 2] for row, code in enumerate(first)]))
    rows = columns.rows(torch.tensor([[-1.0, -1], [0, 0], [1, 1], [2, 0], [3, 1]]))
    assert rows.T.tolist() == [[0, 0, 0, 1, 2], [3, 4, 5, 4, 5]]


@pytest.mark.slow
def test_a_column_with_a_category_for_each_of_100000_rows_needs_little_memory():
    write_rows("many.csv", [{"name": f"n{n}", "x": n % 7, "y": n % 7 / 2} for n in range(100_000)])
    trained = train(*command("many.csv", "trainer.epochs=1"), before=capped)
    assert read_json(trained / "run.json")["scores"]["val"]["metrics"]["mae"] < 0.3


@pytest.mark.slow
def test_two_ranks_give_the_weights_of_one(table):
    runs = [
        train(*command(table, "trainer.epochs=2", f"trainer.devices={n}"), to=f"on{n}")
        for n in (1, 2)
    ]
    one, two = (safetensors.torch.load(weights(trained)) for trained in runs)
    torch.testing.assert_close(one, two, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights(table, trained, tmp_path):
    started = Command("train", *command(table, "trainer.epochs=60", "run_dir=cut"))
    log = tmp_path / "cut" / "metrics.jsonl"
    started.wait_for(lambda: log.exists() and log.stat().st_size)
    started.process.terminate()
    assert started.finish().status == 143
    run("train", "resume=cut").ok()
    assert weights("cut") == weights(trained)


@pytest.mark.slow
def test_it_exports_to_onnx(trained):
    """`export` writes the graph only if onnxruntime agrees with the model."""
    run("export", trained).ok()
    assert list(trained.rglob("*.onnx"))

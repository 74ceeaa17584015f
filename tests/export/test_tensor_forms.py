"""Each transform on a batch, in PyTorch and in onnxruntime, against its result for one record."""

import numpy as np
import onnxruntime
import pytest
import torch

from trainrig.data import Field
from trainrig.data.recipe import FitLength
from trainrig.datasets.rddac import AlignOnDepth, CleanForce, CleanOil, CleanSheet, Tare
from trainrig.datasets.series import EvenSteps
from trainrig.errors import DamagedRecordError
from trainrig.transforms import FillMissing, MaskMissing, Peak, PickChannels

LOADS = ("load_cell_1", "load_cell_2", "load_cell_3", "load_cell_4", "total_force")


def logged(random, rows):
    """Out of order, at uneven and partly repeated times, with gaps in some records."""
    values = random.randn(rows, 3)
    values[:, 0] = random.choice(3 * rows, rows, replace=random.rand() < 0.5)
    values[:, 1:][random.rand(rows, 2) < random.choice([0, 0.2])] = np.nan
    return values


def stroke(random, rows):
    """A punch that rises a little, then falls with jitter, by too little in some records."""
    time = np.linspace(0, 3, rows) + random.uniform(0, 0.1)
    travel = random.choice([25, 45, 60]) * np.sin(time - 0.3).clip(min=-0.05)
    position = (2 * (100 + travel + 0.4 * random.randn(rows))).round() / 2
    return np.column_stack([time, 20 + random.rand(rows), position, 50 * random.rand(rows, 5)])


def traverse(random, rows):
    values = 1 + 0.1 * random.randn(rows) + 5 * (random.rand(rows) < 0.05)
    values[random.rand(rows) < 0.05] = random.choice([np.nan, -9])
    return np.column_stack([np.sort(random.uniform(-3, 210, rows)), values])


CHANNELS = {logged: ("t", "a", "b"), stroke: ("time", "punch_temp", "punch_pos", *LOADS)}
SHEET, OIL = ("sensor_position", "sheet_thickness"), ("sensor_position", "oil_value")
CASES = {
    "resample": (logged, [FillMissing("x", 2)], False),
    "pad": (logged, [FillMissing("x")], True),
    "mask": (logged, [MaskMissing("x"), PickChannels("x", ["b", "a"])], False),
    "mask and pad": (logged, [MaskMissing("x", 3)], True),
    "peak": (logged, [MaskMissing("x"), Peak("x", "x", "a")], None),
    "untimed": (logged, [EvenSteps("x")], False),
    "untimed gaps": (logged, [EvenSteps("x", missing="interpolate")], True),
    "timed": (logged, [EvenSteps("x", "t")], False),
    "mean": (logged, [EvenSteps("x", "t", "mean", "interpolate")], False),
    "last": (logged, [EvenSteps("x", "t", "last", "keep"), MaskMissing("x")], True),
    "extremes": (logged, [EvenSteps("x", "t", "mean", "interpolate", keep_extremes=True)], False),
    "rate": (logged, [EvenSteps("x", missing="keep", sample_rate=8), FillMissing("x")], False),
    "tare": (stroke, [Tare("x")], False),
    "depth": (stroke, [CleanForce("x"), Tare("x"), AlignOnDepth("x", output="x")], False),
    "force": (stroke, [CleanForce("x")], False),
    "sheet": (traverse, [CleanSheet("x"), MaskMissing("x")], False),
    "oil": (traverse, [CleanOil("x")], False),
}


class Steps(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.make, transforms, padded = CASES[case]
        channels = CHANNELS.get(self.make, OIL if case == "oil" else SHEET)
        self.dtype = "float64" if self.make is logged else "float32"
        fields = {"x": Field("x", self.dtype, (None, len(channels)), "row", channels)}
        self.steps = []
        for transform in [*transforms, *[None] * (padded is not None)]:
            transform = transform or FitLength(fields["x"], 25, padded)
            self.steps.append((transform, fields))
            fields = fields | {field.name: field for field in transform.describe(fields)}
        self.names = list(fields)

    def forward(self, values):
        batch = {"x": values}
        for transform, fields in self.steps:
            batch |= transform.in_graph(batch, fields)
        return [batch[name] for name in self.names]

    def in_numpy(self, values):
        record = {"x": values}
        for transform, fields in self.steps:
            record |= transform(record, fields)
        return [record[name] for name in self.names]

    def batch(self, random, rows, count=8):
        return np.stack([self.make(random, rows) for _ in range(count)]).astype(self.dtype)

    def assert_agrees(self, run):
        random, compared = np.random.RandomState(0), 0
        for rows in (1, 2, 7, 25, 49, 300):
            batch = self.batch(random, rows)
            for values, *found in zip(batch, *run(batch), strict=True):
                try:
                    expected = self.in_numpy(values)
                except DamagedRecordError:
                    assert not all(np.isfinite(part).all() for part in found)
                    continue
                compared += 1
                for ours, theirs in zip(found, expected, strict=True):
                    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
        assert compared >= 8


@pytest.mark.parametrize("case", CASES)
def test_a_batch_gives_each_records_own_result_and_nan_for_a_damaged_one(case):
    steps = Steps(case)
    steps.assert_agrees(lambda batch: [part.numpy() for part in steps(torch.from_numpy(batch))])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["mask", "peak", "mean", "last", "extremes", "depth", "sheet", "oil"]
)
def test_onnxruntime_does_too_for_any_number_of_rows(case):
    steps = Steps(case).eval()
    example = torch.from_numpy(steps.batch(np.random.RandomState(1), 61, 3))
    program = torch.onnx.export(steps, (example,), dynamic_shapes=({0: "batch", 1: "rows"},))
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    steps.assert_agrees(lambda batch: session.run(None, {"values": batch}))

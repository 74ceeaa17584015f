"""The index against pybids, and written trees against the BIDS schema: `make oracle-bids`."""

import json

import pytest
from bidsschematools.validator import validate_bids

from bids import BIDSLayout
from support import run, shared_data
from trainrig.datasets.bids import BIDSDataset

IMAGES = [".nii", ".nii.gz"]


def assert_indexed_alike(root, scope="raw", folder=""):
    layout = BIDSLayout(root / folder, validate=scope == "raw", is_derivative=scope != "raw")
    theirs = {file.path: file for file in layout.get(extension=IMAGES)}
    ours = {str(file.path): file for file in BIDSDataset.open(root).files(scope, extension=IMAGES)}
    assert ours
    assert ours.keys() == theirs.keys()
    for path, file in ours.items():
        entities = {"desc" if k == "description" else k: v for k, v in file.entities.items()}
        assert entities == theirs[path].get_entities(metadata=False)
        assert file.metadata == theirs[path].get_metadata()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The demo's tree, and the derivative that an inference writes for it."""
    home = tmp_path_factory.mktemp("written")
    run("demo", "bids", home / "demo", "--records", 4).ok()
    settings = ["data_loader=bids", f"data_loader.args.data_dir={home / 'demo'}", "report=false"]
    run("train", *settings, "trainer.epochs=1", f"run_dir={home / 'run'}").ok()
    run("infer", f"run={home / 'run'}", "split=all", f"out={home / 'out'}", "report=false").ok()
    return home


@pytest.mark.parametrize(
    "place",
    [("ds000114",), ("bids_synthetic",), ("bids_synthetic", "fmriprep", "derivatives/fmriprep")],
)
def test_the_real_trees_are_indexed_as_pybids_does(place):
    assert_indexed_alike(shared_data("bids").resolve() / place[0], *place[1:])


def test_sidecars_at_every_level_merge_as_in_pybids(tmp_path):
    (tmp_path / "dataset_description.json").write_text('{"Name": "x", "BIDSVersion": "1.9.0"}')
    for sub in ("01", "02"):
        for task, run_ in (("a", "_run-01"), ("a", "_run-02"), ("b", "")):
            path = tmp_path / f"sub-{sub}/ses-x/func/sub-{sub}_ses-x_task-{task}{run_}_bold.nii"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    sidecars = [
        "task-a_bold.json",
        "task-b_bold.json",
        "sub-01/sub-01_task-a_bold.json",
        "sub-02/ses-x/sub-02_ses-x_task-b_bold.json",
        "sub-01/ses-x/func/sub-01_ses-x_task-a_run-02_bold.json",
    ]
    for number, name in enumerate(sidecars):
        (tmp_path / name).write_text(json.dumps({"Nearest": name, f"Own{number}": {"n": number}}))
    assert_indexed_alike(tmp_path)


@pytest.mark.parametrize(
    "place",
    [
        ("demo",),
        ("demo", "labels", "derivatives/labels"),
        ("out", "trainrig", "derivatives/trainrig"),
    ],
)
def test_written_trees_are_read_by_pybids_and_named_as_the_schema_asks(written, place):
    assert_indexed_alike(written / place[0], *place[1:])
    result = validate_bids(str(written.joinpath(place[0], *place[2:])))
    assert result["path_listing"]
    assert result["path_tracking"] == []

import pytest

from bids.studies import write_study
from trainrig.datasets.bids import BIDSDataset, BIDSReference


@pytest.fixture
def study(tmp_path):
    """Six subjects with masks, which the test may change."""
    return write_study(tmp_path / "study")


@pytest.fixture
def pairs(study):
    masks = BIDSReference("dseg", scope="labels")
    return BIDSDataset.open(study).records(BIDSReference("T1w"), masks, "age")

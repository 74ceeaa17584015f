import pytest

from croissant.published import write_rddac


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """The small download: 18 synthetic parts, and a table of all 9,000. Tests only read it."""
    return write_rddac(tmp_path_factory.mktemp("sample"), listed=range(9000))


@pytest.fixture
def download(tmp_path):
    """Four parts that the test may change, with six in the table. Part 5000 has no oil."""
    return write_rddac(tmp_path / "download", [0, 500, 1500, 5000], [0, 1, 500, 1500, 5000, 8999])

import pytest

from nps.events import as_file, event, training_config, write_events
from support import run
from trainrig.datasets.nps.demo import write_demo


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """37 simulated events with noise, then an empty one, one of one hit and one of noise alone."""
    folder = tmp_path_factory.mktemp("simulated")
    write_demo(folder, 37, noise=True)
    return write_events(folder, {37: event([]), 38: event([0]), 39: event([-1, -1, -1])})


@pytest.fixture(scope="session")
def trained(simulated, tmp_path_factory):
    """The run of the tutorial's JSON file with fewer epochs, and what the command printed."""
    home = tmp_path_factory.mktemp("trained")
    file = as_file(home / "t.json", training_config(simulated, epochs=22))
    result = run("train", "-c", file, cwd=home).ok()
    (folder,) = (home / "saved" / "vtp_hit").iterdir()
    return folder, result


@pytest.fixture
def folder(tmp_path):
    """Ten small events that the test may change. Event n has energies from 100 n."""
    return write_events(tmp_path / "events", [event(energy=100.0 * n) for n in range(10)])

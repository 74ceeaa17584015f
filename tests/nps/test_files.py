"""What is read from an event's files, and what is refused."""

import io
import logging
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from nps.events import event, write_events
from support import read_json, run, shared_data
from trainrig import DamagedRecordError
from trainrig.datasets.nps import NPSDataLoader, NPSDataset


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def only_event(tmp_path, arrays, **args):
    return NPSDataset(data_dir=write_events(tmp_path / "one", [arrays]), **args)[0]


@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        ([[0, 1, 0], [2, 3, 4]], [[0, 0, 3], [1, 2, 4]]),
        ([[0, 0, 3], [1, 2, 4]], [[0, 0, 3], [1, 2, 4]]),
        ([[0, 1, 2, 3], [1, 2, 3, 4]], [[0, 1, 2, 3], [1, 2, 3, 4]]),
        ([], [[], []]),
    ],
    ids=["as written", "truly two rows", "a chain", "none"],
)
def test_edges_are_de_interleaved_only_if_they_were_interleaved(tmp_path, stored, meant):
    graph = only_event(tmp_path, event(edge_index=stored), feature_mode="hit")
    assert graph.edge_index.tolist() == meant


@pytest.mark.parametrize(
    "save",
    [
        lambda values: values.astype(values.dtype.newbyteorder(">")),
        lambda values: values.astype("f4"),
        lambda values: values.astype("i2"),
        np.asfortranarray,
    ],
    ids=["big-endian", "floats", "integers", "fortran order"],
)
def test_other_storage_gives_the_same_event(tmp_path, save):
    arrays = {name: save(v) for name, v in event(edge_index=[[0, 1, 0], [2, 3, 4]]).items()}
    graph = only_event(tmp_path, arrays, feature_mode="hit")
    assert graph.x[1].tolist() == [101, 41]
    assert graph.edge_index.tolist() == [[0, 0, 3], [1, 2, 4]]
    assert (graph.x.dtype, graph.y.dtype) == (torch.float32, torch.int64)


def test_waveforms_come_with_a_warning_and_are_refused_if_misaligned(tmp_path, caplog):
    graph = only_event(tmp_path / "a", event(), logger=logging.getLogger("mine"))
    assert graph.x.shape == (5, 110)
    assert "its rows may not be those of the labels" in caplog.text
    misaligned = event(waveforms=np.zeros((7, 110)))
    with pytest.raises(ValueError, match=r"7 rows for 5 hits.*feature_mode=hit"):
        only_event(tmp_path / "b", misaligned)
    assert only_event(tmp_path / "c", misaligned, feature_mode="hit").x.shape == (5, 2)


def cut(path):
    path.write_bytes(path.read_bytes()[:-3])


def declare_huge(path):
    with path.open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12, 2)}
        np.lib.format.write_array_header_1_0(file, header)


def grow(path):
    with path.open("ab") as file:
        file.truncate(2**27)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("hits", cut, "holds 77"),
        ("hits", lambda path: path.write_bytes(b""), "not a .npy file"),
        ("hits", lambda path: path.write_text("100,40\n101,41\n"), "not a .npy file"),
        ("hits", declare_huge, "16,000,000,000,000 bytes"),
        ("hits", grow, "the limit is 67,108,864"),
        ("hits", np.array([Trap()]), "pickled objects"),
        ("hits", np.zeros((5, 3)), r"shape \(5, 3\), not \(N, 2\)"),
        ("hits", np.full((5, 2), np.nan), "NaN"),
        ("geometry", np.zeros((4, 2)), "4 entries, but hits.npy has 5"),
        ("cluster_index", np.full(5, 0.5), "not whole numbers"),
        ("cluster_type", np.full(5, 2), "holds 2"),
        ("edge_index", np.array([[0], [5]]), "leads to hit 5"),
        ("edge_index", np.array([[-1], [0]]), "leads to hit -1"),
        ("edge_index", np.zeros((3, 2), int), r"not \(2, E\)"),
    ],
)
def test_a_damaged_event_is_named_or_skipped(folder, name, damage, cause):
    path = folder / "6" / f"{name}.npy"
    damage(path) if callable(damage) else np.save(path, damage)
    with pytest.raises(DamagedRecordError, match=f"{path.parent}: .*{cause}"):
        list(NPSDataLoader(data_dir=folder, feature_mode="hit"))
    (batch,) = NPSDataLoader(data_dir=folder, feature_mode="hit", on_error="skip")
    assert sorted(batch.ids) == [0, 1, 2, 3, 4, 5, 7, 8, 9]
    assert not Path("sprung").exists()


def test_a_deep_check_reads_the_waveforms_too(folder):
    cut(folder / "3" / "waveforms.npy")
    settings = "data_loader=nps_hits", f"data_loader.args.data_dir={folder}"
    run("check", *settings, "deep=true").refused(folder / "3", "waveforms.npy")


def test_pt_events_hold_what_libtorch_wrote():
    home = shared_data("nps") / "pt_events"
    expected, dataset = read_json(home / "expected.json"), NPSDataset("torch", data_dir=home)
    assert [path.name for path in dataset.paths] == sorted(expected)
    for path, graph in zip(dataset.paths, dataset, strict=True):
        for name, tensor in expected[path.name]["tensors"].items():
            assert (list(graph[name].shape), graph[name].tolist()) == (
                tensor["shape"],
                tensor["values"],
            )


def test_pt_events_of_one_width_make_a_batch():
    home = shared_data("nps") / "pt_events"
    (batch,) = NPSDataLoader(
        source="torch", paths=[home / "00000001.pt", home / "00000000.pt"], shuffle=False
    )
    assert batch.y.flatten().tolist() == [0, 0, -1, 0, 0, 0, 1, -1]
    assert batch.edge_index.tolist() == [[3, 3, 6], [4, 5, 6]]
    assert (batch.x.shape, batch.edge_attr.shape, batch.y.dtype) == ((8, 110), (3, 0), torch.int64)
    assert "cluster_type" not in batch
    with pytest.raises(DamagedRecordError, match=r"02.pt: x has shape \(4, 20\), not \(N, 110\)"):
        list(NPSDataLoader(source="torch", data_dir=home))


def flip_a_value(path):
    content = bytearray(path.read_bytes())
    content[content.index(np.float64(100.5).tobytes()) + 6] ^= 1
    path.write_bytes(content)


def unpack_past_the_limit(path):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        shutil.copyfileobj(io.BytesIO(bytes(2**26)), member := archive.open("more", "w"))
        member.close()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "cut short"),
        (flip_a_value, "checksum"),
        (unpack_past_the_limit, "the limit is"),
        (lambda path: torch.save([Trap()] * 5, path), "never loaded"),
        (lambda path: torch.save({"x": torch.ones(1)}, path), "should hold a list"),
        (lambda path: torch.save([torch.ones(1).expand(10**12)] * 5, path), "the limit is"),
    ],
)
def test_a_damaged_pt_event_is_named_or_skipped(tmp_path, damage, cause):
    for name in ("0.pt", "1.pt"):
        shutil.copyfile(shared_data("nps") / "pt_events" / "00000000.pt", tmp_path / name)
    damage(tmp_path / "0.pt")
    with pytest.raises(DamagedRecordError, match=f"0.pt: .*{cause}"):
        list(NPSDataLoader(source="torch", data_dir=tmp_path))
    assert NPSDataLoader(source="torch", data_dir=tmp_path, on_error="skip").ids == [1]
    assert not Path("sprung").exists()

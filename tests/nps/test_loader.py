"""The interface that upstream's users know."""

import logging
import os
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from nps.events import event, write_events
from support import ROOT, read_json, shared_data
from trainrig import ConfigError, build_loader
from trainrig.data.location import given_or_demo
from trainrig.datasets.nps import NPSDataLoader, NPSDataset, TorchGraphBatch, demo

THINNING = {"module": "datasets.nps", "type": "DownsampleNoise", "args": {"mask_scale": 0.5}}
PAGE = """
from datasets.nps import NPSDataLoader, NPSDataset, TorchGraphBatch
loader = NPSDataLoader(data_dir={!r}, source="npy", feature_mode="hit", batch_size=16,
                       shuffle=True, validation_split=0.2, num_workers=4)
validation_loader = loader.split_validation()
batch = next(iter(loader))
print(list(batch.x.shape), list(batch.pos.shape), list(batch.edge_index.shape),
      batch.batch.unique().numel(), batch.y.unique().tolist(), len(validation_loader))
"""


def hits(folder, **args):
    return NPSDataLoader(data_dir=folder, **{"feature_mode": "hit", "shuffle": False} | args)


def ids_of(loader):
    return [id for batch in loader for id in batch.ids]


def test_datasets_nps_is_the_same_loader(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "pytorch_src")
    assert import_module("datasets.nps").NPSDataLoader is NPSDataLoader


@pytest.mark.slow
def test_a_script_imports_datasets_nps_from_a_checkout(folder):
    env = os.environ | {"PYTHONPATH": str(ROOT / "pytorch_src")}
    script = [sys.executable, "-c", PAGE.format(str(folder))]
    printed = subprocess.run(script, env=env, capture_output=True, text=True, check=True).stdout
    assert printed == "[40, 2] [40, 2] [2, 0] 8 [0, 1] 1\n"


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("use_torch_loader", [False, True])
def test_a_batch_is_what_pyg_makes_of_the_files(simulated, use_torch_loader, cache):
    graphs = []
    for name in sorted(map(str, range(40))):
        held = {path.stem: torch.from_numpy(np.load(path)) for path in (simulated / name).iterdir()}
        graph = Data(x=held["hits"].float(), pos=held["geometry"].float(), y=held["cluster_index"])
        graph.cluster_type = held["cluster_type"]
        graph.edge_index = held["edge_index"].reshape(-1, 2).T
        graphs.append(graph)
    expected = Batch.from_data_list(graphs)

    loader = hits(simulated, batch_size=64, use_torch_loader=use_torch_loader, cache=cache)
    (batch,) = (batch.to("cpu") for batch in loader)
    assert isinstance(batch, TorchGraphBatch if use_torch_loader else Batch)
    assert batch.edge_attr is None
    assert batch.num_graphs == 40
    for name in ("x", "pos", "y", "cluster_type", "edge_index", "batch", "ptr"):
        torch.testing.assert_close(getattr(batch, name), expected[name], rtol=0, atol=0)
    for parts in [loader.dataset] if use_torch_loader else [loader.dataset, batch.to_data_list()]:
        for part, graph in zip(parts, graphs, strict=True):
            torch.testing.assert_close(part.to_dict(), graph.to_dict(), rtol=0, atol=0)


def test_batches_do_not_share_their_contents(folder):
    first, second = hits(folder, batch_size=7)
    assert (first.num_graphs, second.num_graphs) == (7, 3)
    assert (first.x[0, 0], second.x[0, 0]) == (0, 700)


def test_without_pyg_there_are_torch_batches(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    loader = hits(folder)
    assert isinstance(next(iter(loader)), TorchGraphBatch)
    assert loader.dataset[3].x[0].tolist() == [300, 40]


def test_the_split_is_upstreams(tmp_path):
    write_events(tmp_path, [event([0])] * 100)
    names = sorted(map(str, range(100)))
    for vector in read_json(shared_data("nps") / "split_vectors.json"):
        loader = hits(tmp_path, max_files=vector["n"], validation_split=vector["split"])
        for served, places in [(loader, "train"), (loader.split_validation() or [], "valid")]:
            assert ids_of(served) == [int(names[place]) for place in sorted(vector[places])]
        sizes = loader.get_train_size(), loader.get_val_size()
        assert sizes == (len(vector["train"]), len(vector["valid"]))


def test_by_default_there_is_no_validation(folder):
    assert hits(folder).split_validation() is None


@pytest.mark.parametrize("share", [-0.1, -1, 1.0, 1.5, 10, 11])
def test_a_split_out_of_range_is_an_assertion_error_and_a_config_error(folder, share):
    with pytest.raises(AssertionError, match="validation_split") as caught:
        hits(folder, validation_split=share)
    assert isinstance(caught.value, ConfigError)


def test_wrong_arguments_raise_upstreams_errors(folder, tmp_path):
    for make in (NPSDataset, NPSDataLoader):
        with pytest.raises(ValueError, match="data_dir or paths"):
            make()
        with pytest.raises(ValueError, match="no source 'root'"):
            make(source="root", data_dir=folder)
        with pytest.raises(ValueError, match="Did you mean 'hit'"):
            make(data_dir=folder, feature_mode="hits")
        with pytest.raises(RuntimeError, match="give the folder above it"):
            make(data_dir=folder / "0")
        with pytest.raises(RuntimeError, match="cannot open the folder"):
            make(data_dir=tmp_path / "nowhere")


def test_shuffle_is_honoured_and_each_pass_is_a_new_epoch(folder):
    loader = hits(folder, shuffle=True, validation_split=3, batch_size=2)
    first, second = ids_of(loader), ids_of(loader)
    assert first != second
    assert sorted(first) == sorted(second) == ids_of(hits(folder, validation_split=3))
    loader.set_epoch(0)
    assert ids_of(loader) == first
    assert ids_of(loader.split_validation()) == [2, 4, 8]


def test_the_validation_loader_takes_other_arguments(folder):
    loader = hits(folder, validation_split=3)
    batches = list(loader.split_validation(batch_size=2, use_torch_loader=True))
    assert [(type(b), b.ids) for b in batches] == [
        (TorchGraphBatch, [2, 4]),
        (TorchGraphBatch, [8]),
    ]
    assert isinstance(next(iter(loader)), Batch)


def test_events_are_sorted_as_text_and_keep_their_names(tmp_path):
    assert hits(write_events(tmp_path / "a", dict.fromkeys([2, 10, 1], event()))).ids == [1, 10, 2]
    named = write_events(tmp_path / "b", dict.fromkeys(["event_02", "007", ".pyg"], event()))
    assert hits(named).ids == ["007", "event_02"]


def test_paths_win_over_data_dir_and_keep_their_order(folder, tmp_path):
    other = write_events(tmp_path / "other", {5: event()})
    paths = [folder / "5", other / "5", folder / "1", folder / "2"]
    assert hits("nowhere", paths=paths, max_files=3).ids == ["events/5", "other/5", "events/1"]
    with pytest.raises(ConfigError, match="given twice"):
        hits(None, paths=paths * 2)


def test_incomplete_events_are_reported_and_do_not_count(folder, caplog):
    (folder / "1" / "waveforms.npy").unlink()
    loader = hits(folder, max_files=3, logger=logging.getLogger("mine"))
    assert ids_of(loader) == [0, 2, 3]
    assert [graph.x[0, 0] for graph in loader.dataset] == [0, 200, 300]
    assert f"1 incomplete event. The first: {folder / '1'} lacks waveforms.npy" in caplog.text


def test_metadata_becomes_attributes(folder):
    dataset = NPSDataset(data_dir=folder, metadata={"run": 4599})
    assert (dataset.ncols_, dataset.nrows_, dataset.nsamples_, dataset.run_) == (30, 36, 110, 4599)


def test_a_loader_takes_a_dataset_or_a_subset_of_one(folder):
    dataset = NPSDataset(data_dir=folder, feature_mode="hit")
    assert next(iter(NPSDataLoader(dataset, False, 2))).x[::5, 0].tolist() == [0, 100]
    subset = torch.utils.data.Subset(dataset, [7, 3])
    assert next(iter(NPSDataLoader(subset, False, 2))).x[::5, 0].tolist() == [700, 300]


def test_loading_leaves_the_data_and_the_global_seed_alone(folder):
    files, state = sorted(folder.rglob("*")), np.random.get_state()[1].copy()
    assert len(ids_of(hits(folder, shuffle=True, validation_split=0.2))) == 8
    assert sorted(folder.rglob("*")) == files
    assert (np.random.get_state()[1] == state).all()


def test_a_changed_event_is_packed_again_even_with_its_old_size_and_time(folder):
    os.utime(folder / "4" / "cluster_index.npy", (1, 1))
    assert next(iter(hits(folder))).y.max() == 1
    np.save(folder / "4" / "cluster_index.npy", np.arange(5))
    os.utime(folder / "4" / "cluster_index.npy", (1, 1))
    assert next(iter(hits(folder))).y.max() == 4


@pytest.mark.parametrize("num_workers", [0, 2])
def test_downsampling_masks_every_array_and_spares_validation(tmp_path, num_workers):
    labels = [-1, 0, -1, -1, 0, -1, -1, 0, -1]
    write_events(tmp_path, [event(labels, 0, edge_index=[[1, 4], [1, 7]])] * 3)
    loader = hits(tmp_path, augment=[THINNING], validation_split=1, num_workers=num_workers)
    (batch,) = loader
    rows = batch.x[:, 0].long()
    assert batch.ptr.tolist() == [0, 5, 10]  # int((3 + 1) * 0.5) noise hits stay.
    assert batch.y.tolist() == [labels[row] for row in rows]
    assert batch.pos[:, 0].tolist() == rows.tolist()
    assert batch.cluster_type.tolist() == (batch.y == 0).tolist()
    assert rows[batch.edge_index].tolist() == [[1, 1, 1, 1], [4, 7, 4, 7]]
    assert next(iter(loader.split_validation())).y.tolist() == labels


def test_find_data_takes_the_data_folder_or_else_marked_demo_data(folder, cache):
    spec = {"module": "datasets.nps", "type": "NPSDataLoader", "args": {"find_data": True}}
    given_or_demo(None, demo.CACHED_NAME, lambda place: demo.write_demo(place, 3))
    source = build_loader(spec).source
    assert (len(source), source.synthetic) == (3, True)
    folder.rename("data")
    source = build_loader(spec).source
    assert (len(source), source.synthetic) == (10, False)

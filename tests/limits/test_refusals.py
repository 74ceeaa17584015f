"""Small input that would take huge memory or time. Each command runs under a cap on both."""

import gzip
import json
import struct
import zipfile
from pathlib import Path

import h5py
import msgpack
import nibabel
import numcodecs
import numpy as np
import pandas as pd
import pytest

from atomic.samples import write_store
from bids.studies import scan_path, write_study
from nps.events import event, write_events
from shards.readings import write_tar
from support import capped, read_json, run, series_config, train, write_rows

MB = 2**20
PIECES = 48
"""Of 32 MB each: more than the cap allows."""


def refused(*arguments, naming):
    run(*arguments, before=capped).refused(*naming)


def preset(name, path):
    return f"data_loader={name}", f"data_loader.args.data_dir={path}"


def multiplying(first, template):
    """Ten keys, each of which names the one before it nine times."""
    pairs = zip("abcdefghi", "bcdefghij", strict=True)
    return f"a: {first}\n" + "".join(f"{new}: {template(old, new)}\n" for old, new in pairs)


CONFIGS = {
    "aliases.yaml": (multiplying("&a x", lambda a, b: f"&{b} [{f'*{a}, ' * 9}]"), "100,000"),
    "merges.yaml": (
        multiplying("&a {x: 1}", lambda a, b: f"&{b} {{<<: [{f'*{a}, ' * 9}]}}"),
        "100,000",
    ),
    "itself.yaml": ("a: &a [*a]", "32 deep"),
    "deep.yaml": ("a: " + "[" * 5000 + "]" * 5000, "32 deep"),
    "deep.json": ('{"a": ' * 600 + "1" + "}" * 600, "32 deep"),
    "cycle.yaml": ("name: ${run_dir}\nrun_dir: ${name}", "circle"),
    "texts.yaml": (multiplying("x", lambda a, b: f"${{{a}}}" * 9), "limit"),
    "lists.yaml": (multiplying("[x]", lambda a, b: json.dumps([f"${{..{a}}}"] * 9)), "limit"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_that_multiplies_or_nests(name):
    text, cause = CONFIGS[name]
    Path(name).write_text(text)
    refused("train", "-c", name, naming=[name, cause])


@pytest.mark.parametrize("override", ["name=" + "[" * 2000 + "]" * 2000, "a." * 2000 + "a=1"])
def test_an_override_that_nests(override):
    refused("train", override, naming=["32 deep"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"a": ' * 600 + "1" + "}" * 600, "not a valid"), ('{"a": ' + "9" * 5000 + "}", "digits")],
    ids=["nesting", "digits"],
)
def test_a_manifest_that_nests_or_holds_a_huge_number(series, text, cause):
    (series / "metadata.json").write_text(text)
    refused("train", *series_config(series), naming=["metadata.json", cause])


def test_a_length_that_no_record_could_have(series):
    refused("train", *series_config(series, length=10**9), naming=["1,000,000,000", "limit"])


def test_a_model_too_large_for_the_machine_is_one_message(series):
    result = run("train", *series_config(series), "model.args.hidden=[99999,99999]", before=capped)
    assert result.status == 1
    assert result.err.startswith("error: Out of memory")
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    ("shape", "chunks", "naming"),
    [
        ((10**10, 2), (8, 2), ["80,000,000,000", "limit"]),
        ((16, 2), (4 * 10**8, 2), ["3,200,000,000", "limit"]),
    ],
)
def test_an_hdf5_file_that_declares_a_huge_array_or_chunk(series, shape, chunks, naming):
    with h5py.File(series / "3.h5", "w") as file:
        file.create_dataset("signal/data", shape, "f4", chunks=chunks, maxshape=(None, 2))
    refused("train", *series_config(series), naming=["3.h5", *naming])


def write_bomb(path, name, method, declared):
    """A zip of one member, `PIECES` x 32 MB of zeros, whose headers give the size `declared`."""
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        with archive.open(name, "w") as member:
            for _ in range(PIECES):
                member.write(bytes(32 * MB))
        archive.getinfo(name).file_size = declared


@pytest.mark.slow
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_that_is_larger_than_it_says(series, method):
    (series / "3.h5").unlink()
    write_bomb(series / "more.zip", "3.h5", method, declared=1000)
    refused("train", *series_config(series), naming=["3.h5", "CRC"])


def write_declaring(path, name, declared, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr(name, bytes(1000))
        archive.getinfo(name).file_size = declared


def test_a_zip_member_that_unpacks_past_the_limit(series):
    (series / "3.h5").unlink()
    write_declaring(series / "more.zip", "3.h5", 10**10)
    refused("train", *series_config(series), naming=["10,000,000,000", "limit"])


def test_a_compressed_checkpoint(series):
    trained = train(*series_config(series))
    write_declaring(trained / "checkpoints/step-999999999.pt", "archive/data.pkl", 10**10)
    refused("train", f"resume={trained}", naming=["step-999999999.pt", "compressed"])


def write_npy_header(path, shape):
    with Path(path).open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)


def test_an_event_that_declares_a_huge_array(tmp_path):
    write_events(tmp_path / "events", [event([0, 0, 1], 0)] * 3)
    write_npy_header(tmp_path / "events/1/hits.npy", (10**10, 2))
    refused("train", *preset("nps_hits", "events"), naming=["hits.npy", "80,000,000,000"])


@pytest.mark.parametrize(
    ("declared", "method", "naming"),
    [
        (10**10, zipfile.ZIP_DEFLATED, ["10,000,000,000", "limit"]),
        (1000, zipfile.ZIP_BZIP2, ["compressed"]),
    ],
)
def test_a_pt_event_that_could_unpack_past_the_limit(declared, method, naming):
    Path("events").mkdir()
    write_declaring("events/0.pt", "archive/data.pkl", declared, method)
    arguments = (*preset("nps_hits", "events"), "data_loader.args.source=torch")
    refused("train", *arguments, naming=["0.pt", *naming])


def edit_json(path, change):
    content = read_json(path)
    change(content)
    path.write_text(json.dumps(content))


def test_a_store_that_declares_a_huge_index_or_chunk():
    edit_json(
        write_store(Path("a.zarr")) / "zarr.json",
        lambda root: root["attributes"].update(num_samples=10**10),
    )
    refused("train", *preset("atomic", "a.zarr"), naming=["223.5 GiB", "limit"])
    edit_json(
        write_store(Path("b.zarr")) / "core/forces/zarr.json",
        lambda array: array["chunk_grid"]["configuration"].update(chunk_shape=[10**10, 3]),
    )
    refused("train", *preset("atomic", "b.zarr"), naming=["111.8 GiB", "limit"])


@pytest.mark.parametrize("codec", [numcodecs.Zstd(1), numcodecs.GZip(1)], ids=["zstd", "gzip"])
def test_a_chunk_that_unpacks_to_more_than_a_chunk(codec):
    forces = write_store(Path("a.zarr")) / "core/forces"
    compressor = {"name": codec.codec_id, "configuration": {"level": 1}}
    edit_json(forces / "zarr.json", lambda a: a.update(codecs=[a["codecs"][0], compressor]))
    (forces / "c/0/0").write_bytes(codec.encode(bytes(32 * MB)) * PIECES)
    refused("train", *preset("atomic", "a.zarr"), naming=["core/forces", "unpack to its 524,280"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.xyz.gz", "a.cif.gz"])
def test_a_structure_file_that_unpacks_past_the_limit(name):
    Path(name).write_bytes(gzip.compress(b"\n" * 32 * MB) * 65)
    refused("train", *preset("atomic", name), naming=[name, "2 GiB"])


def test_atoms_so_close_that_each_would_have_all_others_as_neighbours():
    places = np.random.RandomState(0).rand(20_000, 3) + 1
    atoms = "".join(f"H {x} {y} {z}\n" for x, y, z in places)
    Path("a.xyz").write_text(f"{len(places)}\nenergy=1\n{atoms}")
    arguments = (*preset("atomic", "a.xyz"), "data_loader.args.target=energy")
    refused("train", *arguments, naming=["20,000 neighbours", "5,000"])


def write_shard(samples):
    members = {f"{n}.msgpack": msgpack.packb(sample) for n, sample in enumerate(samples)}
    return preset("shards", write_tar(Path("a.tar"), members))


def test_a_sample_that_declares_a_huge_array():
    sound, huge = (b"\3<f4\1" + struct.pack("<q", size) + bytes(8) for size in (2, 10**10))
    samples = [{"waveform": waveform, "anomaly": True} for waveform in (sound, huge)]
    refused("train", *write_shard(samples), naming=["sample 1", "40,000,000,000"])


def test_an_array_without_values_that_declares_a_huge_length():
    sound = b"\3<f4\2" + struct.pack("<2q", 1, 2) + bytes(8)
    hollow = b"\3<f4\2" + struct.pack("<2q", 10**10, 0)
    samples = [{"waveform": waveform, "anomaly": True} for waveform in (sound, hollow)]
    refused("train", *write_shard(samples), naming=["sample 1", "no values"])


@pytest.mark.slow
def test_samples_that_each_have_a_field_of_their_own():
    arguments = write_shard({f"reading {n}": n} for n in range(15_000))
    refused("train", *arguments, naming=["a.tar", "field names", "limit"])


@pytest.mark.parametrize(("side", "naming"), [(30_000, ["limit"]), (2000, ["cut short"])])
def test_an_image_that_declares_huge_sides(tmp_path, side, naming):
    study = write_study(tmp_path / "study", 2)
    header = nibabel.load(scan_path(study, 1)).header
    header.set_data_shape((side,) * 3)
    header.set_data_dtype("u1")
    scan_path(study, 1).write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    arguments = [*preset("bids", study), "deep=true"]
    refused("check", *arguments, "model=unet", naming=[f"{side**3:,}", *naming])
    refused("check", *arguments, naming=["sub-01", "limit"])


def test_an_image_that_unpacks_to_more_than_it_declares(tmp_path):
    study = write_study(tmp_path / "study", 2)
    with scan_path(study, 1).open("ab") as file:
        file.write(gzip.compress(bytes(32 * MB), 1) * PIECES)
    refused("check", *preset("bids", study), "deep=true", naming=["sub-01_T1w", "far more"])


def test_a_table_that_names_a_huge_array():
    write_npy_header("0.npy", (10**10,))
    with Path("0.npy").open("ab") as file:
        file.truncate(file.tell() + 4 * 10**10)  # It is sparse, and takes no room on disk.
    write_rows("a.csv", [{"signal": "0.npy", "y": 1}])
    arguments = (*preset("table", "a.csv"), "data_loader.args.target=y")
    refused("train", *arguments, naming=["40,000,000,000", "limit"])


def test_a_parquet_file_that_declares_billions_of_rows():
    pd.DataFrame({"x": np.ones(1000), "y": 2.0}).to_parquet("a.parquet")
    content = Path("a.parquet").read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    # A count of 1,000 and one of ten billion, in Thrift's compact form.
    footer = content[start:-8].replace(b"\x16\xd0\x0f", b"\x16\x80\x90\xdf\xc0\x4a")
    Path("a.parquet").write_bytes(
        content[:start] + footer + struct.pack("<I", len(footer)) + b"PAR1"
    )
    arguments = (*preset("table", "a.parquet"), "data_loader.args.target=y")
    refused("train", *arguments, naming=["10,000,000,000 rows", "limit"])


def test_one_huge_id_among_many():
    write_rows("a.csv", [{"id": n or "x" * 100_000, "x": n, "y": n} for n in range(20_000)])
    arguments = (*preset("table", "a.csv"), "data_loader.args.target=y")
    refused("train", *arguments, naming=["line 2", "100,000 characters"])

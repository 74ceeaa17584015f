"""Ordinary Croissant data sets, and HDF5 as instruments write it."""

import io
import json
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
from mlcroissant._src.core.rdf import make_context
from PIL import Image

from support import infer, read_json, read_rows, run, series_config, shared_data, train, write_rows
from trainrig import ConfigError, DamagedRecordError, DataError, testing
from trainrig.datasets.croissant import CroissantDataLoader

PUBLISHED = [
    ("titanic", "passengers"),
    ("titanic", "genders"),
    ("titanic", "embarkation_ports"),
    ("simple-parquet", "persons"),
    ("simple-split", "data"),
    ("pass-mini", "images"),
]


def flat(record):
    for key, value in record.items():
        yield from flat(value) if isinstance(value, dict) else [(key.split("/")[-1], value)]


@pytest.mark.parametrize(("name", "record_set"), PUBLISHED)
def test_the_published_examples_give_their_records(name, record_set):
    folder = shared_data("croissant") / name
    lines = (folder / "output" / f"{record_set}.jsonl").read_text().splitlines()
    loader = CroissantDataLoader(folder, record_set=record_set, validation_split=0)
    source = loader.source
    # The published output of simple-split holds its training records only.
    assert len(source) == len(lines) + 2 * (name == "simple-split")
    order = loader.assigned["train"].tolist()
    if name == "pass-mini":  # Published in the order of the folders that its tars were unpacked to.
        order = [source.ids.tolist().index(json.loads(line)["images/hash"]) for line in lines]
    for index, line in zip(order, lines, strict=True):
        for field, expected in flat(json.loads(line)):
            if field in source.fields:
                assert "mode=RGB size=3x2" in expected
                assert source.read(index, [field])[field].shape == (2, 3, 3)
                continue
            found = source.columns[field][index]
            if found.dtype.kind == "M":
                assert found == np.datetime64(expected)
            else:
                assert np.isnan(found) if expected == "None" else found == expected


def test_titanic_trains_as_it_lies_and_names_its_spelling_of_empty():
    folder = shared_data("croissant") / "titanic"
    args = {"data_dir": folder, "record_set": "passengers", "target": "survived"}
    args["inputs"] = "[pclass,gender,age,fare]"
    typed = [f"data_loader.args.{key}={value}" for key, value in args.items()]
    typed += ["data_loader=croissant", "task=classification", "trainer.epochs=5", "report=false"]
    typed += ["model=mlp"]
    run("train", *typed).refused("'?'", "missing_values")
    gaps = ["data_loader.args.missing_values=['?']", "data_loader.args.fill_missing=true"]
    out = infer(train(*typed, *gaps), f"data={folder}")
    assert read_json(out / "metrics.json")["metrics"]["accuracy"] > 0.75
    assert len(read_rows(out / "predictions.csv")) == 1309


def file(id, path, format, **more):
    named = {"@id": id, "name": id, "encodingFormat": format}
    return {"@type": "cr:FileObject", "contentUrl": path, "sha256": "0"} | named | more


def files(id, includes, format, **more):
    named = {"@id": id, "name": id, "encodingFormat": format}
    return {"@type": "cr:FileSet", "includes": includes} | named | more


def field(id, type, origin=None, transform=None, more=None, **extract):
    kind = (
        "field" if "/" in str(origin) else "fileSet" if str(origin).endswith("s") else "fileObject"
    )
    source = {kind: {"@id": origin}} | ({"extract": extract} if extract else {})
    source |= {"transform": transform} if transform else {}
    described = {"@type": "cr:Field", "@id": id, "name": id, "dataType": type}
    return described | ({"source": source} if origin else {}) | (more or {})


def refers(id):
    return {"references": {"field": {"@id": id}}}


def write_manifest(distribution, **record_sets):
    sets = [
        {"@type": "cr:RecordSet", "@id": id, "name": id}
        | (fields if isinstance(fields, dict) else {"field": fields})
        for id, fields in record_sets.items()
    ]
    manifest = {"@context": make_context(), "@type": "sc:Dataset", "name": "made-up"}
    manifest |= {"conformsTo": "http://mlcommons.org/croissant/1.1"}
    manifest |= {"distribution": distribution, "recordSet": sets}
    Path("metadata.json").write_text(json.dumps(manifest))


def columns(*names, **args):
    source = CroissantDataLoader(".", **args).source
    return [source.columns[name].tolist() for name in names]


def write_parts(lots=("a", "b")):
    parts = [("007", "b", "1.5", "dev"), ("008", "z", "2.5", "fit"), ("009", "a", "", "fit")]
    write_rows("parts.csv", [dict(zip(("no", "lot", "mm", "use"), p, strict=True)) for p in parts])
    pd.DataFrame({"lot": lots, "press": [2, 1]}).to_parquet("lots.parquet")
    presses = [{"no": 1, "made": "2024/03/04"}, {"no": 2, "made": "2023/01/02"}]
    Path("presses.json").write_text(json.dumps({"items": presses}))
    uses = [("fit", "cr:TrainingSplit"), ("dev", "cr:ValidationSplit")]
    write_manifest(
        [
            file("part", "https://example.org/files/parts.csv", "text/csv"),
            file("lot", "lots.parquet", "application/x-parquet"),
            file("machine", "presses.json", "application/json"),
        ],
        uses={
            "dataType": "cr:Split",
            "field": [field("uses/name", "sc:Text"), field("uses/url", "sc:URL")],
            "data": [{"uses/name": name, "uses/url": url} for name, url in uses],
        },
        presses=[
            field("presses/no", "cr:Int32", "machine", jsonPath="$.items[*].no"),
            field(
                "presses/made",
                "sc:Date",
                "machine",
                {"format": "yyyy/dd/MM"},
                jsonPath="$.items[*].made",
            ),
        ],
        lots=[
            field("lots/lot", "sc:Text", "lot", column="lot"),
            field("lots/press", "cr:UInt8", "lot", more=refers("presses/no"), column="press"),
            field("lots/made", "sc:Date", "presses/made"),
        ],
        parts={
            "key": {"@id": "parts/no"},
            "field": [
                field("parts/no", "sc:Text", "part", column="no"),
                field("parts/lot", "sc:Text", "part", more=refers("lots/lot"), column="lot"),
                field("parts/use", "sc:Text", "part", more=refers("uses/name"), column="use"),
                field("parts/width", "cr:Float32", "part", column="mm"),
                field("parts/press", "cr:Int64", "lots/press"),
                field("parts/made", "sc:Date", "lots/made"),
                field("parts/plant", "sc:Text", more={"value": "north"}),
            ],
        },
    )


def test_joins_run_through_csv_parquet_and_json_and_splits_go_by_their_terms():
    write_parts()
    loader = CroissantDataLoader(".")
    found = loader.source.columns
    np.testing.assert_equal(found["width"], [1.5, 2.5, np.nan])
    np.testing.assert_equal(found["press"], [1, np.nan, 2])
    np.testing.assert_equal(found["made"], np.array(["2024-04-03", "NaT", "2023-02-01"], "M8[us]"))
    assert found["plant"].tolist() == ["north"] * 3
    assert (loader.ids, loader.split_validation().ids) == (["008", "009"], ["007"])


def test_a_key_that_repeats_a_missing_file_and_a_wrong_name_are_each_named():
    write_parts(lots=("a", "a"))
    with pytest.raises(DataError, match="'lots', which has 'a' more than once"):
        columns("press")
    with pytest.raises(ConfigError, match="Did you mean 'parts'"):
        columns(record_set="prts")
    Path("parts.csv").unlink()
    with pytest.raises(DataError, match=r"downloads nothing, so put it there as parts\.csv"):
        columns("lot")


def test_lines_lists_and_json_lines_are_read():
    Path("a.txt").write_text("1;2\n3;4;5\n")
    Path("b.jsonl").write_text('{"x": 1.5}\n{"x": 2}\n')
    write_manifest(
        [files("texts", "*.txt", "text/plain"), file("log", "b.jsonl", "application/jsonlines")],
        rows=[
            field("rows/number", "sc:Integer", "texts", fileProperty="lineNumbers"),
            field(
                "rows/v",
                "sc:Float",
                "texts",
                {"separator": ";"},
                {"isArray": True},
                fileProperty="lines",
            ),
        ],
        logged=[field("logged/x", "cr:Float16", "log", column="x")],
    )
    source = CroissantDataLoader(".", record_set="rows").source
    assert source.columns["number"].tolist() == [0, 1]
    assert source.read(1, ["v"])["v"].tolist() == [3, 4, 5]
    assert columns("x", record_set="logged") == [[1.5, 2]]


def test_beside_decimal_commas_a_point_is_never_read_as_a_decimal_one():
    Path("a.csv").write_text("mm;count\n1,5;1.200\n2,25;3\n")
    fields = [field(f"rows/{name}", "sc:Float", "part", column=name) for name in ("mm", "count")]
    write_manifest([file("part", "a.csv", "text/csv")], rows=fields)
    with pytest.raises(DataError, match=r"'1\.200' in column 'count' could be thousands"):
        columns("mm", "count")


def png(level, size=(6, 4)):
    content = io.BytesIO()
    Image.new("RGB", size, (level, 0, 255 - level)).save(content, "png")
    return content.getvalue()


def write_pictures(form):
    named = {
        f"pics/{('dark', 'light')[n % 2]}/{n:02d}.png": png(n + 200 * (n % 2)) for n in range(20)
    }
    named |= {"pics/dark/00.png": png(0, (9, 9)), "pics/dark/x.png": b"", "pics/._1.png": b""}
    if form == "folder":
        for name, content in named.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content)
    elif form == "zip":
        with zipfile.ZipFile("all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in named.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(f"all.{form}", "w:gz" if form == "tar.gz" else "w") as archive:
            for name, content in named.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    held = {} if form == "folder" else {"containedIn": {"@id": "all"}}
    write_manifest(
        [
            *([file("all", f"all.{form}", "application/x-tar")] if held else []),
            files("pics", "pics/**/*.png", "image/png", excludes="*/x.png", **held),
        ],
        pictures=[
            field("pictures/image", "sc:ImageObject", "pics", fileProperty="content"),
            field(
                "pictures/label",
                "sc:Text",
                "pics",
                {"regex": r"pics/(\w+)/"},
                fileProperty="fullpath",
            ),
        ],
    )


@pytest.mark.parametrize("form", ["folder", "zip", "tar", "tar.gz"])
def test_images_come_from_folders_and_archives_at_one_size(form):
    write_pictures(form)
    batch = next(iter(CroissantDataLoader(".", target="label", shuffle=False, validation_split=0)))
    assert batch["image"].shape == (20, 4, 6, 3)
    assert batch["image"][:, 0, 0, 0].tolist() == [*range(0, 20, 2), *range(201, 220, 2)]
    assert batch["label"].tolist() == ["dark"] * 10 + ["light"] * 10


def test_images_train_and_their_loader_keeps_the_contract():
    write_pictures("zip")
    args = {"data_dir": ".", "target": "label", "batch_size": 7}
    spec = {"module": "datasets.croissant", "type": "CroissantDataLoader", "args": args}
    testing.check_loader(spec, ["fork"])
    typed = [f"data_loader.args.{key}={value}" for key, value in args.items()]
    typed += ["data_loader=croissant", "task=classification", "model=fcn_small", "report=false"]
    out = infer(train(*typed, "trainer.epochs=10"), "data=.")
    assert read_json(out / "metrics.json")["metrics"]["accuracy"] == 1


def test_a_damaged_image_and_a_tar_cut_short_are_named():
    write_pictures("tar")
    Path("all.tar").write_bytes(Path("all.tar").read_bytes()[:4096])
    with pytest.raises(DataError, match=r"all\.tar is damaged"):
        CroissantDataLoader(".", target="label")
    write_pictures("folder")
    Path("pics/dark/02.png").write_bytes(png(2)[:45])
    with pytest.raises(DamagedRecordError, match=r"02\.png is damaged"):
        len(CroissantDataLoader(".", target="label"))


def test_images_inside_parquet_are_decoded():
    pd.DataFrame({"image": [{"bytes": png(n), "path": ""} for n in (3, 9)]}).to_parquet("a.parquet")
    image = field("rows/image", "sc:ImageObject", "parts", {"jsonPath": "bytes"}, column="image")
    write_manifest([files("parts", "*.parquet", "application/x-parquet")], rows=[image])
    assert CroissantDataLoader(".").source.read(1, ["image"])["image"][0, 0].tolist() == [9, 0, 246]


def test_beside_hdf5_sized_types_are_numbers_and_a_regex_on_a_name_is_a_field(series, monkeypatch):
    monkeypatch.chdir(series)
    write_manifest(
        [file("table", "table.csv", "text/csv"), files("scans", "*.h5", "application/x-hdf5")],
        rows=[
            field("rows/height", "cr:Float32", "table", column="height"),
            field("rows/subject", "cr:Int32", "table", column="subject"),
        ],
        measured=[
            field(
                "measured/signal",
                "sc:Float",
                "scans",
                {"regex": "signal/data"},
                fileProperty="content",
            ),
            field(
                "measured/no", "cr:Int32", "scans", {"regex": r"(\d+)\.h5"}, fileProperty="filename"
            ),
        ],
    )
    source = CroissantDataLoader(".").source
    assert list(source.fields) == ["signal"]
    assert [source.columns[name].dtype.kind for name in ("height", "subject")] == ["f", "i"]
    assert source.columns["no"].tolist() == list(range(40))


def read_one(index=None, **dataset):
    with h5py.File("1.h5", "w") as file:
        file.create_dataset("x", **dataset)
    source = CroissantDataLoader(".", {"x": {"path": "x", "index": index}}).source
    return source.fields["x"], source.read(0, ["x"])["x"].tolist()


def test_a_compound_datasets_numbers_become_named_channels():
    dtype = [("time", ">f8"), ("tag", "S3"), ("raw", "u2"), ("at", "i1", (2,))]
    found, values = read_one(data=np.array([(0.5, b"a", 60000, (1, 2))] * 3, dtype))
    assert (found.channels, found.shape) == (("time", "raw", "at[0]", "at[1]"), (None, 4))
    assert values == [[0.5, 60000, 1, 2]] * 3


def test_complex_values_keep_both_parts():
    found, values = read_one(data=np.array([1 + 2j, 3 - 4j], "c8"))
    assert (found.channels, values) == (("real", "imaginary"), [[1, 2], [3, -4]])


def test_variable_length_rows_are_read_if_they_agree_or_one_is_chosen():
    def rows(*lengths):
        return {"data": np.fromiter(map(np.arange, lengths), object), "dtype": h5py.vlen_dtype(int)}

    assert read_one(index=1, **rows(2, 3))[1] == [0, 1, 2]
    assert read_one(index="$[0:2]", **rows(2, 2, 3))[1] == [[0, 1], [0, 1]]
    with pytest.raises(DamagedRecordError, match="differ in length"):
        read_one(**rows(2, 3))


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
def test_unsigned_values_under_a_plug_in_filter_train(series, dtype):
    packing = {"u2": hdf5plugin.Zstd, "u4": hdf5plugin.LZ4, "u8": hdf5plugin.Blosc}[dtype]()
    for id in range(40):
        with h5py.File(series / f"{id}.h5", "w") as file:
            for name in ("a", "b"):
                file.create_dataset(name, data=np.full(64, 60_000 + id, dtype), **packing)
    view = {"a": {"path": "a"}, "b": {"path": "b"}}
    config = partial(series_config, series, view=view, inputs=["a"], target="b")
    scores = read_json(train(*config(), "trainer.epochs=20") / "run.json")["scores"]["test"]
    assert scores["metrics"]["mae"] < scores["baselines"]["mean"]["mae"] / 2

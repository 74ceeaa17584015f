"""A file per record in each format, folders and patterns, and real recorders' files."""

import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import loadmat, savemat, wavfile

from series.test_series_files import curves_of, loader_of
from support import read_json, run, shared_data
from trainrig.errors import ConfigError, DataError

ANGLE, TORQUE = np.arange(12.0), np.array([0, 1, 4, 2, 8, 5, 7, 1, 3, 9, 6, 2.0])
BOTH = np.stack([ANGLE, TORQUE], axis=1)


def write_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


def json_steps(path, tool):
    parts = [
        {"graph": {"angle": ANGLE[rows].tolist(), "torque": TORQUE[rows].tolist()}, "speed": 4}
        for rows in (slice(5), slice(5, None))
    ]
    write_json(path, {"tool": tool, "sample rate": 50, "torque unit": "Nm", "steps": parts})


def json_rows(path, tool):
    rows = [{"angle": angle, "torque [Nm]": torque} for angle, torque in BOTH.tolist()]
    write_json(path, {"meta": {"tool": tool}, "fs": "50 Hz", "samples": rows})


def mat(path, tool):
    torque = {"torque": TORQUE[:, None], "unit": "Nm"}
    savemat(path, {"angle": ANGLE, "drive": torque, "Fs": 50, "tool": tool})


def npz(path, tool):
    np.savez(path, angle=ANGLE, torque=TORQUE, torque_unit="Nm", sample_rate=50, tool=tool)


def hdf5(path, tool):
    with h5py.File(path, "w") as file:
        file.attrs.update(tool=tool, sampling_rate=50)
        file["drive/angle"], file["drive/torque"] = ANGLE.astype(">i2"), TORQUE
        file["drive/torque"].attrs["units"] = "Nm"
        file["alias"] = h5py.SoftLink("/drive/angle")


def hdf5_table(path, tool):
    with h5py.File(path, "w") as file:
        file["tool"], file["data"] = tool, BOTH
        file["data"].attrs.update(columns=["angle", "torque"], units=["", "Nm"], fs=50)


def tdms(path, tool):
    from nptdms import ChannelObject, RootObject, TdmsWriter

    step = {"wf_increment": 0.02}
    with TdmsWriter(path) as file:
        angle = ChannelObject("drive", "angle", ANGLE, step)
        torque = ChannelObject("drive", "torque", TORQUE, step | {"unit_string": "Nm"})
        file.write_segment([RootObject({"tool": tool}), angle, torque])


def csv(path, tool):
    top = f"Tool,{tool}\nSample rate,0.05 kHz\nOperator,me\n\nangle,torque\n,Nm\n"
    Path(path).write_text(top + "".join(f"{angle},{torque}\n" for angle, torque in BOTH))


WRITERS = {json_steps: "json", json_rows: "json", mat: "mat", npz: "npz", hdf5: "h5"}
WRITERS |= {hdf5_table: "hdf5", tdms: "tdms", csv: "csv"}


@pytest.mark.parametrize("write", WRITERS)
def test_a_file_gives_its_channels_units_rate_and_columns(write):
    Path("data").mkdir()
    for id, tool in enumerate("ABA"):
        write(f"data/{id}.{WRITERS[write]}", tool)
    loader = loader_of("data", where={"tool": "A"})
    batch, signal = next(iter(loader)), loader.fields["signal"]
    assert (batch.ids, signal.channels, signal.units) == ([0, 2], ("angle", "torque"), ("", "Nm"))
    np.testing.assert_equal(batch["signal"].numpy(), [BOTH, BOTH])
    assert batch["signal_extent"][0].tolist() == [12, 0, 11 / 50]
    assert loader.fields["signal_extent"].units == ("", "s", "s")


@pytest.mark.parametrize("write", [json_steps, mat, npz, hdf5, tdms])
def test_a_file_that_is_cut_short_is_named_or_skipped(write):
    Path("data").mkdir()
    for id in range(3):
        write(path := Path(f"data/{id}.{WRITERS[write]}"), "A")
    path.write_bytes(path.read_bytes()[: -40 if write is tdms else path.stat().st_size // 2])
    with pytest.raises(DataError, match=rf"{path.name}.*(damaged|cut short)"):
        curves_of("data")
    assert list(curves_of("data", on_error="skip")) == [0, 1]


def test_wav_files_of_any_depth_and_rate_give_the_same_sound():
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate // 10) / rate)

    Path("data").mkdir()
    wavfile.write("data/1.wav", 8000, (tone(8000) * 2**15).round().astype("i2"))
    wavfile.write("data/2.wav", 8000, (tone(8000) * 2**7 + 128).round().astype("u1"))
    # At the first file's rate, 7 kHz would pass for 1 kHz unless it is filtered out.
    whistle = 0.3 * np.sin(2 * np.pi * 7000 * np.arange(1600) / 16000)
    wavfile.write("data/3.wav", 16000, (tone(16000) + whistle).astype("f4"))
    for curve in curves_of("data").values():
        np.testing.assert_allclose(curve[20:-20, 0], tone(8000)[20:-20], atol=0.01)
    Path("data/2.wav").write_bytes(Path("data/1.wav").read_bytes()[:500])
    with pytest.raises(DataError, match=r"2\.wav is damaged"):
        curves_of("data")


@pytest.mark.parametrize("given", ["rates", "times"])
def test_channels_at_different_rates_meet_on_the_axis_of_the_fastest(given):
    with h5py.File("part.h5", "w") as file:
        file["fast/force"], file["slow/heat"] = TORQUE[:9], [20, 24, 32]
        for group, rate, count in (("fast", 8, 9), ("slow", 2, 3)):
            if given == "rates":
                file[group].attrs["sample_rate"] = rate
            else:
                file[f"{group}/time"] = np.arange(count) / rate
    batch = next(iter(loader_of("part.h5")))
    assert batch["signal"][0].T.tolist() == [[*TORQUE[:9]], [20, 21, 22, 23, 24, 26, 28, 30, 32]]
    assert batch["signal_extent"].tolist() == [[9, 0, 1]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"a": [1, 2, 3, 4], "b": [1, 2, 3]}, "differ in length: a has 4, b has 3"),
        ({"a": [1, 2, "err", 4], "b": [1, 2, 3, 4]}, "'a' does not hold numbers alone.*err"),
        ({"a": [1, None, 3]}, "'a' is empty, NaN or infinite at sample 1"),
        ({"result": "OK"}, "no list of numbers"),
        ([{"id": 1, "a": [1, 2, 3]}, {"id": 2, "a": [4, 5, 6]}], "several records"),
        ([{"id": n // 2, "a": n} for n in range(4)], r"several records \(0, 1\)"),
        ({"steps": [{"time": list(range(9)), "a": list(range(9))}] * 2}, "'time' goes back"),
    ],
)
def test_json_that_is_not_one_clean_curve_is_refused(content, words):
    write_json("part.json", content)
    with pytest.raises(DataError, match=words):
        curves_of("part.json")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_untrusted_files_run_no_code_and_lead_to_no_other_file():
    np.savez("pickled.npz", force=np.array([Trap(), Trap()]))
    hdf5("secret.h5", "A")
    with h5py.File("linked.h5", "w") as file:
        file["force"] = h5py.ExternalLink("secret.h5", "/drive/angle")
    with h5py.File("outside.h5", "w") as file:
        file.create_dataset("force", (8,), "u1", external=[("secret.h5", 0, 8)])
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("force", (2**40,), "f8", chunks=(1024,))
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("force.npy", b"")
        archive.infolist()[0].file_size = 2**40
    causes = {"pickled.npz": "pickle", "linked.h5": "external link", "outside.h5": "external"}
    for name, cause in (causes | dict.fromkeys(["huge.h5", "huge.npz"], "The limit")).items():
        with pytest.raises(DataError, match=f"{name}.*{cause}"):
            curves_of(name)
    assert not Path("ran").exists()


def columns_of(loader, *names):
    source = loader.source
    return {
        id: [source.columns[n][row] for n in names] for row, id in enumerate(source.ids.tolist())
    }


def test_folders_give_the_split_and_the_label_and_tell_files_of_one_name_apart():
    for name in ("train/good/a", "train/bad/b", "Test/good/c", "Test/bad/a"):
        write_json(f"data/{name}.json", {"force": [1, 2, 3]})
    write_json("data/metadata.json", {"version": 1})
    write_json("data/runs/first/run.json", {"losses": [3, 2, 1]})
    loader = loader_of("data")
    assert columns_of(loader, "label") == {
        "Test/bad/a": ["bad"],
        "b": ["bad"],
        "train/good/a": ["good"],
        "c": ["good"],
    }
    assert loader.split_test().ids == ["Test/bad/a", "c"]
    assert columns_of(loader_of("data/train"), "label") == {"a": ["good"], "b": ["bad"]}


def test_a_subfolder_beside_files_is_read_too():
    Path("data/late").mkdir(parents=True)
    for name in ("1", "2", "late/3"):
        Path(f"data/{name}.csv").write_text("force\n1\n2\n")
    assert loader_of("data").ids == [1, 2, 3]
    assert loader_of("data", nested=False).ids == [1, 2]


def test_recordings_are_joined_with_a_table_and_their_sidecars_are_no_records(caplog):
    Path("data").mkdir()
    for id in (1, 2):
        npz(f"data/{id}.npz", "A")
        write_json(f"data/{id}.json", {"operator": "me"})
    Path("data/results.csv").write_text("id,result\n2,NOK\n1,OK\n")
    loader = loader_of("data", where={"result": "NOK"})
    loader.warn_at_inference()
    assert loader.ids == [2] and "2 files (1.json, 2.json)" in caplog.text


@pytest.mark.parametrize("held", [2**30, 0])
def test_a_scalar_may_be_the_id_but_not_of_two_files(held, monkeypatch):
    monkeypatch.setattr("trainrig.datasets.series.samples.MOST_HELD_BYTES", held)
    for name, serial in (("a", 9), ("b", 8)):
        write_json(f"data/{name}.json", {"serial": serial, "ok": name == "a", "x": [1, 2, serial]})
    found = curves_of("data", id_column="serial", where={"ok": True})
    np.testing.assert_equal(found, {9: [[1], [2], [9]]})
    write_json("data/c.json", {"serial": 9, "x": [1, 2, 3]})
    with pytest.raises(DataError, match=r"a\.json and .*c\.json are both the record 9"):
        curves_of("data", id_column="serial")


def test_a_matlab_file_of_version_7_3_is_read_as_the_hdf5_that_it_is():
    with h5py.File("part.mat", "w", userblock_size=512) as file:
        file["force"], file["Fs"] = TORQUE[None], [[50.0]]
        file["tool"] = np.array([[ord(letter)] for letter in "AB"], "u2")
        file["tool"].attrs["MATLAB_class"] = np.bytes_("char")
    np.testing.assert_equal(curves_of("part.mat", where={"tool": "AB"}), {"part": TORQUE[:, None]})


def test_a_pattern_names_the_parts_of_a_path_down_to_one_file(caplog):
    Path("data/2024").mkdir(parents=True)
    for name in ("2024/east_0041.log", "2024/west_7.log", "2024/summary.csv"):
        Path("data", name).write_text("1.5  20\n2.5  21\n3.5  23\n")
    args = {"pattern": "{year}/{line}_{id}.log", "column_names": ["force", "heat"]}
    loader = loader_of("data", **args)
    loader.warn_of_traps()
    assert columns_of(loader, "year", "line") == {"0041": [2024, "east"], "7": [2024, "west"]}
    assert "2024/summary.csv" in caplog.text
    np.testing.assert_equal(
        curves_of("data/2024/west_7.log", **args), {7: [[1.5, 20], [2.5, 21], [3.5, 23]]}
    )
    with pytest.raises(ConfigError, match=r"pattern: no file.*east_0041\.log"):
        loader_of("data", pattern="{id}.txt")


def samples_of(loader, index=0):
    return loader.source.read(index, ["signal"])["signal"]


def test_the_bearings_read_as_scipy_reads_them():
    folder = shared_data("bearings")
    loader = loader_of(folder, channels={"drive": "*_DE_time", "fan": "*_FE_time"})
    assert loader.source.ids.tolist() == ["B007_0", "IR007_0", "Normal_0"]
    for index, number in enumerate(["122", "109", "097"]):
        file = loadmat(folder / f"{loader.source.ids[index]}.mat")
        expected = np.hstack([file[f"X{number}_DE_time"], file[f"X{number}_FE_time"]])
        np.testing.assert_equal(samples_of(loader, index), expected)
    with pytest.raises(DataError, match="fits more than one name: X122_DE_time, X122_FE_time"):
        loader_of(folder, channels={"drive": "*_time"})
    with pytest.raises(DataError, match=r"IR007_0\.mat has no channel.*shell pattern"):
        len(loader_of(folder))


@pytest.mark.parametrize("name", ["raw1.tdms", "big_endian.tdms"])
def test_a_real_tdms_file_reads_as_nptdms_reads_it(name):
    from nptdms import TdmsFile

    path = shared_data("recorders") / name
    channels, loader = TdmsFile.read(path).groups()[0].channels(), loader_of(path)
    np.testing.assert_equal(samples_of(loader).T, [channel[:] for channel in channels])
    signal = loader.fields["signal"]
    assert signal.channels == tuple(channel.name for channel in channels)
    assert signal.units == tuple(c.properties.get("unit_string", "") for c in channels)
    assert next(iter(loader))["signal_extent"][0, 2] == pytest.approx(channels[0].time_track()[-1])


def test_a_real_mdf_file_reads_as_asammdf_reads_it():
    from asammdf import MDF

    path = shared_data("recorders") / "ASAP2_Demo_V171.mf4"
    names = ["ASAM.M.SCALAR.UBYTE.RAT_FUNC.DIV_10", "ASAM_[15].M.MATRIX_DIM_16.UBYTE.IDENTICAL"]
    with path.open("rb") as stream, MDF(stream) as file:
        fast, slow = file.select(names)
    loader = loader_of(path, channels=names)
    assert loader.source.fields["signal"].units == ("s", "km/h", "hours")
    between = np.interp(fast.timestamps, slow.timestamps, slow.samples)
    np.testing.assert_equal(samples_of(loader).T, [fast.timestamps, fast.samples, between])


def test_the_unscrewing_runs_go_in_as_they_lie():
    folder = shared_data("unscrewing")
    source = loader_of(folder, channels=["angle_values", "torque_values"]).source
    assert (len(source), (source.columns["label"] == "nicht_loesbar").sum()) == (1210, 229)
    assert (source.own_split() == "test").sum() == 197 + 46
    for name in ("test/loesbar/Cycle_8614", "train/nicht_loesbar/Cycle_8614"):
        graph = read_json(folder / f"{name}.json")["tightening steps"][0]["graph"]
        read = source.read(source.ids.tolist().index(name), ["signal"])["signal"]
        assert read.T.tolist() == [graph["angle values"], graph["torque values"]]


def test_two_levels_that_could_be_the_label_are_named_with_a_pattern_that_can_be_typed():
    for n in range(12):
        folder = Path("press", f"line{n % 2}", ("good", "bad")[n > 7])
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"{n}.npz", force=np.random.RandomState(n).randn(9))
    given = [
        "data_loader=series",
        "task=anomaly",
        "data_loader.args.data_dir=press",
        "report=false",
    ]
    pattern = "data_loader.args.pattern={line}/{label}/{id}.npz"
    run("train", *given, "task.args.normal={label:good}").refused("bad, good", pattern)
    assert "every 'label' (bad, good) train as normal" in run("train", *given, pattern).ok().err

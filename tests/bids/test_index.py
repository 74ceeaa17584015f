"""Entities, sidecars, tables and joins."""

from collections import Counter

import pytest

from bids.studies import touch, write
from support import read_json, shared_data
from trainrig import ConfigError, DataError
from trainrig.datasets.bids import BIDSDataset, BIDSReference

T1W, BOLD = BIDSReference(suffix="T1w"), BIDSReference(suffix="bold")
DERIVED = [BIDSReference(suffix=suffix, scope="fmriprep") for suffix in ("bold", "mask")]


def open_shared(tree):
    return BIDSDataset.open(shared_data("bids") / tree)


def values(records, name):
    return records.select(lambda record: record[name]).read()


def anatomy(root, *stems):
    return touch(root, *(f"{s[:6]}/anat/{s}.nii" for s in stems))


@pytest.mark.parametrize("tree", ["ds000114", "bids_synthetic"])
def test_entities_and_metadata_are_those_of_pybids(tree):
    dataset, expected = open_shared(tree), read_json(shared_data("bids") / f"{tree}.expected.json")
    for entity in ("subject", "session", "task"):
        assert dataset.values(entity) == expected[f"{entity}s"]
    found, counts = {}, Counter()
    for scope, prefix in (("raw", ""), ("derivatives", "deriv:")):
        for file in dataset.files(scope, extension=["nii", ".nii.gz"]):
            found[file.path.relative_to(dataset.root).as_posix()] = file
            counts[prefix + file.entities["suffix"]] += 1
    assert counts == expected["image_counts"]
    assert found.keys() == expected["images"].keys()
    for path, image in expected["images"].items():
        file = found[path]
        entities = {"desc" if k == "description" else k: v for k, v in file.entities.items()}
        assert (entities, file.metadata) == (image["entities"], image["metadata"])
        if "events" in image:
            assert file.nearest(".tsv", "events") == dataset.root / image["events"]
        if "bval" in image:
            assert file.nearest(".bval") == dataset.root / image["bval"]


@pytest.mark.parametrize(
    ("tree", "references", "more", "count"),
    [
        ("ds000114", [T1W], (), 20),
        ("ds000114", [BOLD], ("task",), 100),
        ("ds000114", [T1W, BOLD], ("task",), 100),
        ("bids_synthetic", [T1W], (), 10),
        ("bids_synthetic", [BOLD], ("task", "run"), 30),
        ("bids_synthetic", [T1W, BOLD], ("task", "run"), 30),
        ("bids_synthetic", DERIVED, ("task", "run", "space"), 60),
    ],
)
def test_keys_and_counts_of_the_real_trees(tree, references, more, count):
    records = open_shared(tree).records(*references)
    assert (records.key, len(records), records.dropped) == (("subject", "session", *more), count, 0)


def test_a_reference_that_lacks_an_entity_is_shared():
    records = open_shared("ds000114").records(T1W, BOLD)
    scans = records.select(lambda record: record.files["T1w"].path).read()
    assert set(Counter(scans).values()) == {5}


def test_an_optional_entity_is_none_sorts_first_and_matches_only_none(tmp_path):
    assert [key[3] for key in open_shared("bids_synthetic").records(BOLD).keys].count(None) == 10
    stems = ["run-10_T1w", "run-02_T1w", "T1w", "run-2_T2w", "T2w"]
    dataset = BIDSDataset.open(anatomy(tmp_path, *(f"sub-01_{stem}" for stem in stems)))
    assert dataset.records(T1W).keys == [("01", None), ("01", 2), ("01", 10)]
    both = dataset.records(T1W, BIDSReference("T2w"))
    assert (both.keys, both.dropped) == ([("01", None), ("01", 2)], 1)
    assert dataset.records(BIDSReference("T1w", run=None)).keys == [("01",)]


def test_fields_of_all_three_relations_are_those_in_the_tables():
    tables = read_json(shared_data("bids") / "bids_synthetic.expected.json")["tables"]
    records = open_shared("bids_synthetic").records(
        T1W, "age", fields=["participants.sex", "systolic_blood_pressure", "scans.acq_time"]
    )
    for (sub, ses), row in zip(records.keys, records.select(dict_of_fields).read(), strict=True):
        person = tables["participants.tsv"][int(sub) - 1]
        visit = tables[f"sub-{sub}/sub-{sub}_sessions.tsv"][int(ses) - 1]
        scan = tables[f"sub-{sub}/ses-{ses}/sub-{sub}_ses-{ses}_scans.tsv"][0]
        assert row == {
            "age": int(person["age"]),
            "participants.sex": person["sex"],
            "systolic_blood_pressure": int(visit["systolic_blood_pressure"]),
            "scans.acq_time": scan["acq_time"],
        }


def dict_of_fields(record):
    return {name: record[name] for name in record if name not in record.files}


def test_a_field_with_two_candidates_is_an_error_until_its_reference_is_named():
    dataset = open_shared("bids_synthetic")
    with pytest.raises(DataError, match=r"ambiguous.*05:17:54.*05:22:54"):
        dataset.records(T1W, BOLD, "acq_time")
    name = "bold:scans.acq_time"
    assert values(dataset.records(T1W, BOLD, name), name)[0] == "1880-01-10T05:22:54"


def test_a_bare_column_must_be_in_one_of_the_selected_relations(tmp_path):
    touch(tmp_path, "sub-01/ses-a/anat/sub-01_ses-a_T1w.nii")
    write(tmp_path, "participants.tsv", "participant_id\tage\nsub-01\t30\n")
    write(tmp_path, "sub-01/sub-01_sessions.tsv", "session_id\tage\nses-a\t31.5\n")
    dataset = BIDSDataset.open(tmp_path)
    with pytest.raises(ConfigError, match=r"'participants.age', 'sessions.age'"):
        dataset.records(T1W, "age")
    assert values(dataset.records(T1W, "age", relations="sessions"), "age") == [31.5]


def test_incomplete_records_are_dropped_and_counted_or_refused(tmp_path, caplog):
    stems = [f"sub-0{n}_{suffix}" for n in (1, 2, 3, 4) for suffix in ("T1w", "T2w")]
    anatomy(tmp_path, *stems[:-1])
    write(tmp_path, "participants.tsv", "participant_id\tgroup\nsub-01\tNA\nsub-02\tn/a\n")
    arguments = (T1W, BIDSReference("T2w"), "group")
    records = BIDSDataset.open(tmp_path).records(*arguments)
    assert (records.keys, records.dropped, values(records, "group")) == ([("01",)], 3, ["NA"])
    assert "Dropped 3 incomplete records" in caplog.text
    with pytest.raises(DataError, match=r"sub-04.* no matching T2w; sub-02 has no value for group"):
        BIDSDataset.open(tmp_path).records(*arguments, missing="error")


@pytest.mark.parametrize("missing", ["drop", "error"])
def test_two_files_with_one_key_are_an_error_that_names_them(missing):
    with pytest.raises(DataError, match=r"ambiguous for sub-01.*ses-retest_T1w.*ses-test_T1w"):
        open_shared("ds000114").records(T1W, key="subject", missing=missing)


def test_a_given_key_and_names_pair_two_sessions_of_a_subject():
    visits = [BIDSReference("T1w", ses=name, name=name) for name in ("test", "retest")]
    records = open_shared("ds000114").records(*visits, key=["sub"])
    assert (records.key, len(records), list(records.references)) == (
        ("subject",),
        10,
        ["test", "retest"],
    )


def test_nearer_sidecars_win_and_two_in_a_folder_are_an_error(tmp_path):
    anatomy(tmp_path, "sub-01_acq-x_T1w")
    write(tmp_path, "T1w.json", {"a": 1, "b": {"deep": 1}})
    write(tmp_path, "acq-y_T1w.json", {"a": "contradicted"})
    write(tmp_path, "sub-01/sub-01_run-1_T1w.json", {"a": "lacking"})
    write(tmp_path, "sub-01/anat/sub-01_T1w.json", '\ufeff{"b": {"other": 2}}')
    touch(tmp_path, "derivatives/p/sub-01/anat/sub-01_T1w.nii")
    dataset = BIDSDataset.open(tmp_path)
    assert dataset.images(T1W)[0].metadata == {"a": 1, "b": {"other": 2}}
    assert dataset.images(BIDSReference("T1w", scope="p"))[0].metadata == {}
    write(tmp_path, "acq-x_T1w.json", {})
    with pytest.raises(DataError, match=r"T1w.json, acq-x_T1w.json all apply"):
        BIDSDataset.open(tmp_path).images(T1W)[0].metadata  # noqa: B018


def test_other_folders_are_skipped_and_misnamed_images_are_reported(tmp_path, caplog):
    anatomy(tmp_path, "sub-01_T1w", "sub-01_T1w (copy)")
    touch(tmp_path, "sourcedata/sub-02/anat/sub-02_T1w.nii", "sub-01/anat/._sub-01_T1w.nii")
    touch(tmp_path, "sub-03/anat/sub-04_T1w.nii", "derivatives/p/sub-05/anat/sub-05_T1w.nii")
    assert BIDSDataset.open(tmp_path).records(T1W).keys == [("01",)]
    assert "2 images (sub-01/anat/sub-01_T1w (copy).nii, sub-03/anat/sub-04_T1w.nii)" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfparticipant_id\tage\r\nsub-01\t30.5\r\n\r\nsub-02\t41\r\n",
        b"Our study\nparticipant_id;age\nsub-02;41\nsub-01 ;30,5\n;\n",
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_values(tmp_path, content):
    (anatomy(tmp_path, "sub-01_T1w", "sub-02_T1w") / "participants.tsv").write_bytes(content)
    assert values(BIDSDataset.open(tmp_path).records(T1W, "age"), "age") == [30.5, 41]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("sub-01\t89+", r"line 4: '89\+' in column 'age'"),
        ("sub-01\tNA", "line 4: 'NA' .* Write n/a"),
        ("sub-02\t5", "line 4: duplicate id"),
        ("sub-01", "line 4: the row has 1 cells"),
        ("01\t5", "line 4: .* such as sub-01"),
    ],
)
def test_a_faulty_row_is_named_by_its_line(tmp_path, row, cause):
    write(tmp_path, "participants.tsv", f"participant_id\tage\nsub-02\t1\nsub-03\t2\n{row}\n")
    dataset = BIDSDataset.open(anatomy(tmp_path, "sub-01_T1w"))
    with pytest.raises(DataError, match=cause):
        dataset.records(T1W, "age")
    if "89+" in row:
        assert values(dataset.records(T1W, "age", as_text="age"), "age") == ["89+"]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda ds: ds.records(BIDSReference("t1w")), "values of suffix there are: T1w, bold"),
        (lambda ds: ds.records(BIDSReference("T1w", subject=1)), "are: 01, 02"),
        (lambda ds: ds.records(BIDSReference("mask")), r"Derivatives \(fmriprep\)"),
        (lambda ds: ds.records(BIDSReference("mask", scope="fmrirpep")), "mean 'fmriprep'"),
        (lambda ds: ds.records(BIDSReference("T1w", sesion="01")), "mean 'session'"),
        (lambda ds: ds.records(T1W, key=["subjet"]), "mean 'subject'"),
        (lambda ds: ds.records(T1W, "agee"), "mean 'age'"),
        (lambda ds: ds.records(BOLD, DERIVED[0]), "two values are named 'bold'"),
        (lambda ds: ds.records(T1W, missing="skip"), "'drop' or 'error'"),
        (lambda ds: BIDSReference("T1w", port="kspace"), "no port 'kspace'"),
        (lambda ds: BIDSReference("T1w", return_type="bytes", dequantize="attach"), "TENSOR only"),
        (lambda ds: BIDSDataset.open(ds.root.parent), "is not a BIDS folder"),
    ],
)
def test_a_mistake_gets_advice(mistake, advice):
    with pytest.raises((ConfigError, DataError), match=advice):
        mistake(open_shared("bids_synthetic"))

"""Parquet, JSON Lines, workbooks and gzip."""

import gzip
import json
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainrig import DataError
from trainrig.io.tables import ReadOptions, open_table, read_table


def read(path, **options):
    table = read_table(Path(path), ["id"], {}, [], options=ReadOptions(**options))
    return {name: column.tolist() for name, column in table.columns.items()}


WRITTEN = {
    "float16": (pa.array(np.array([0.5, -2], "f2")), {}, [0.5, -2]),
    "uint64": (pa.array([2**64 - 1, 1], pa.uint64()), {}, [str(2**64 - 1), "1"]),
    "decimal": (pa.array([Decimal("0.30"), Decimal("19.99")]), {}, [0.3, 19.99]),
    "duration": (pa.array([timedelta(minutes=1), timedelta(0)]), {}, [60, 0]),
    "year 9999": (pa.array([date(9999, 12, 31), None]), {}, [datetime(9999, 12, 31), None]),
    "zone": (pa.array([0], pa.timestamp("ns", "Asia/Tokyo")), {}, [datetime(1970, 1, 1)]),
    "coded numbers": (pa.array([7, 3, 7]).dictionary_encode(), {}, [7, 3, 7]),
    "digits as text": (pa.array(["1", "2", None]), {}, ["1", "2", ""]),
    "bytes": (pa.array([b"\xff", "ü".encode(), None]), {}, ["\\xff", "ü", ""]),
    "delta": (pa.array([5, -9]), {"x": "DELTA_BINARY_PACKED"}, [5, -9]),
    "delta text": (pa.array(["ab", None, "ac"]), {"x": "DELTA_BYTE_ARRAY"}, ["ab", "", "ac"]),
    "delta lengths": (pa.array(["ab", "c"]), {"x": "DELTA_LENGTH_BYTE_ARRAY"}, ["ab", "c"]),
    "byte streams": (pa.array([0.1, 2.5]), {"x": "BYTE_STREAM_SPLIT"}, [0.1, 2.5]),
    "no rows": (pa.array([], pa.string()), {}, []),
}


@pytest.mark.parametrize("case", WRITTEN)
def test_parquet_gives_the_values_written(case):
    column, encodings, expected = WRITTEN[case]
    options = {"column_encoding": encodings, "use_dictionary": False} if encodings else {}
    pq.write_table(pa.table({"x": column}), "t.parquet", data_page_version="2.0", **options)
    assert read("t.parquet") == {"x": expected}


def test_parquet_text_that_is_not_utf_8_is_damage():
    pq.write_table(pa.table({"x": pa.array(["ü".encode("latin-1")]).view("string")}), "t.parquet")
    with pytest.raises(DataError, match=r"t\.parquet is damaged.*UTF8"):
        read("t.parquet")


def test_a_timestamp_as_spark_writes_it_may_lie_in_the_year_9999():
    table = pa.table({"x": [datetime(9999, 12, 31)]})
    pq.write_table(table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read("t.parquet") == {"x": [datetime(9999, 12, 31)]}


def test_dictionaries_may_differ_by_row_group():
    groups = [
        pa.table({"x": pa.array(g).dictionary_encode()}) for g in (["b", "a"], ["c", None, "b"])
    ]
    with pq.ParquetWriter("t.parquet", groups[0].schema) as writer:
        for group in groups:
            writer.write_table(group)
    assert read("t.parquet") == {"x": ["b", "a", "c", "", "b"]}


def test_a_pandas_index_is_a_column_if_it_has_a_name():
    frame = pd.DataFrame({"x": [1, 2]})
    frame.set_index(pd.RangeIndex(10, 14, 2, name="part")).to_parquet("counting.parquet")
    frame.set_index(pd.Index([9, 4])).to_parquet("unnamed.parquet")
    assert read("counting.parquet") == {"part": [10, 12], "x": [1, 2]}
    assert read("unnamed.parquet") == {"x": [1, 2]}


def test_a_folder_of_parts_has_its_keys_as_columns():
    frame = pd.DataFrame({"id": [1, 2, 3], "year": [2023, 2023, 2024], "site": ["a b", "c", "c"]})
    frame.to_parquet("parts", partition_cols=["year", "site"])
    Path("parts/_SUCCESS").touch()
    assert read("parts") == frame.to_dict("list")
    assert "year=2024" in read_table(Path("parts")).locate(2)


def test_lists_are_arrays_and_structs_are_columns():
    columns = {
        "curve": [[1.0, None], None, [3.0]],
        "grid": [[[1, 2], [3, 4]], [[5, 6]], []],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2)),
        "tool": [{"wear": 1, "make": "a"}, {"wear": 2, "make": "b"}, {"wear": 3, "make": "a"}],
    }
    pq.write_table(pa.table(columns), "t.parquet")
    found = read("t.parquet")
    np.testing.assert_equal(found["curve"], [np.array([1, np.nan]), np.zeros(0), np.array([3])])
    assert [array.tolist() for array in found["grid"]] == columns["grid"]
    assert found["tensor"][2].tolist() == [[8, 9], [10, 11]]
    assert (found["tool.wear"], found["tool.make"]) == ([1, 2, 3], ["a", "b", "a"])


def repeated_megabyte(rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * 2**20])


def test_a_column_is_read_only_when_it_is_asked_for():
    odd = pa.array([[("k", 1)]] * 5000, pa.map_(pa.string(), pa.int8()))
    table = pa.table({"x": range(5000), "odd": odd, "huge": repeated_megabyte(5000)})
    pq.write_table(table, "t.parquet", compression="zstd", store_schema=False)
    columns = open_table(Path("t.parquet")).columns
    assert columns["x"].tolist() == list(range(5000))
    with pytest.raises(DataError, match="'odd' holds map"):
        columns["odd"]
    with pytest.raises(DataError, match=r"'huge'.* The limit is 2,147,483,648"):
        columns["huge"]


def test_a_footer_that_declares_more_rows_than_the_pages_hold_is_damage():
    pq.write_table(pa.table({"x": np.ones(1000)}), "t.parquet")
    content = Path("t.parquet").read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    footer = content[start:].replace(b"\x16\xd0\x0f", b"\x16\xa0\x1f")  # 1,000 and 2,000 in Thrift.
    Path("t.parquet").write_bytes(content[:start] + footer)
    assert pq.read_metadata("t.parquet").num_rows == 2000
    with pytest.raises(DataError, match=r"t\.parquet is damaged"):
        read("t.parquet")


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv.gz"])
def test_a_file_that_is_cut_short_is_damage(name):
    frame = pd.DataFrame({"x": range(500)})
    {"t.parquet": frame.to_parquet, "t.xlsx": frame.to_excel, "t.csv.gz": frame.to_csv}[name](name)
    Path(name).write_bytes(Path(name).read_bytes()[:-30])
    with pytest.raises(DataError, match=f"{name} is damaged"):
        read(name)


def test_json_lines_may_leave_keys_out_and_mix_placeholders_with_numbers():
    lines = ['{"id": "007", "x": 1.5, "at": {"site": "a"}}', "", '{"id": "008", "x": "?"}']
    Path("t.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    found = read("t.jsonl.gz", missing_values=["?"])
    np.testing.assert_equal(found, {"id": ["007", "008"], "x": [1.5, np.nan], "at.site": ["a", ""]})


def test_long_serial_numbers_in_json_lines_keep_their_digits():
    serials = [12345678901234567890, 12345678901234567891]
    Path("t.jsonl").write_text("".join(f'{{"id": {n}, "lot": {n}, "x": 0.5}}\n' for n in serials))
    texts = list(map(str, serials))
    assert read("t.jsonl") == {"id": texts, "lot": texts, "x": [0.5, 0.5]}


def test_json_lines_in_utf_16_without_a_mark_are_refused_until_the_encoding_is_named():
    Path("t.jsonl").write_text('{"x": 1}\n', "utf-16-le")
    with pytest.raises(DataError, match="encoding=utf-16-le"):
        read("t.jsonl")
    assert read("t.jsonl", encoding="utf-16-le") == {"x": [1]}


@pytest.mark.parametrize("line", ['{"x": 2', "[2]"])
def test_a_broken_json_line_is_named(line):
    Path("t.jsonl").write_text(f'{{"x": 1}}\n\n{line}\n')
    with pytest.raises(DataError, match=r"t\.jsonl, line 3"):
        read("t.jsonl")


def test_a_sheet_gives_what_it_shows_below_its_title():
    book = openpyxl.Workbook()
    book.create_sheet("Empty")
    for row in (["Trials"], [], ["ID", "x", "day", "ok"], [3, 1.234, date(2024, 3, 14), True]):
        book.active.append(row)
    book.active.append([4, "2.5", datetime(2024, 3, 15, 8), False])
    book.active["A4"].number_format = book.active["A5"].number_format = "00000"
    book.save("t.xlsx")
    expected = {
        "id": ["00003", "00004"],
        "x": [1.234, 2.5],
        "day": [datetime(2024, 3, 14), datetime(2024, 3, 15, 8)],
        "ok": [True, False],
    }
    assert read("t.xlsx") == expected

    book.create_sheet("Notes").append(["to do"])
    book.save("t.xlsx")
    with pytest.raises(DataError, match=r"several sheets \(Sheet, Notes\).*sheet=NAME"):
        read("t.xlsx")
    with pytest.raises(DataError, match=r"no sheet 'Note'. Did you mean 'Notes'"):
        read("t.xlsx", sheet="Note")
    assert read("t.xlsx", sheet="sheet") == expected
    assert read_table(Path("t.xlsx"), [], {}, ["day"]).columns["x"].tolist() == expected["x"]


def test_each_of_several_merged_cells_has_their_value():
    book = openpyxl.Workbook()
    rows = [
        ["Trials"],
        ["site", "x", "y", "note"],
        ["north", 1, 2],
        [None, 3.5],
        ["south", 5, 6, "a"],
    ]
    for row in rows:
        book.active.append(row)
    for cells in ("A1:D1", "A3:A4", "B4:C4", "D2:E2", "A5:A6"):
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    assert read("t.xlsx") == {
        "site": ["north", "north", "south"],
        "x": [1, 3.5, 5],
        "y": [2, 3.5, 6],
        "note": ["", "", "a"],
    }


def test_a_number_in_a_sheet_is_not_open_to_a_thousands_mark_but_text_is():
    pd.DataFrame({"x": [1.234, 2], "y": ["1.234", "2"]}).to_excel("t.xlsx", index=False)
    assert read("t.xlsx", thousands_mark=".") == {"x": [1.234, 2], "y": [1234, 2]}
    pd.DataFrame({"x": ["0,5"], "y": ["1.234"]}).to_excel("t.xlsx", index=False)
    assert "could be thousands" in read_table(Path("t.xlsx")).doubts["y"]


def test_a_delta_lake_folder_gives_its_current_files_or_an_error():
    def commit(version, *actions):
        Path(f"lake/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))

    Path("lake/_delta_log").mkdir(parents=True)
    Path("lake/site=a b").mkdir()
    for number in range(3):
        pq.write_table(pa.table({"x": [number]}), f"lake/site=a b/part-{number}.parquet")
    first, second, third = ({"path": f"site=a%20b/part-{number}.parquet"} for number in range(3))
    commit(0, {"metaData": {"configuration": {}}}, {"add": first}, {"add": second})
    commit(1, {"remove": first}, {"add": third})
    assert read("lake") == {"x": [1, 2], "site": ["a b", "a b"]}
    assert read("lake/site=a b") == {"x": [1, 2]}

    commit(2, {"add": third | {"deletionVector": {"cardinality": 1}}})
    with pytest.raises(DataError, match=r"Delta Lake.*deletion vectors"):
        read("lake")
    commit(2, {"add": {"path": "gone.parquet"}})
    with pytest.raises(DataError, match=r"lacks gone\.parquet"):
        read("lake")
    Path(f"lake/_delta_log/{0:020}.json").unlink()
    with pytest.raises(DataError, match=r"Delta Lake.*shortened"):
        read("lake")


def test_decimals_stored_as_text_in_parquet_are_numbers_once_declared():
    pq.write_table(pa.table({"x": [f"{n}.5" for n in range(30)]}), "t.parquet")
    with pytest.raises(DataError, match=r"row 1: '0\.5' .*columns\.x=number"):
        read_table(Path("t.parquet")).refuse_doubts("x")
    assert read_table(Path("t.parquet"), [], {"x": "number"}).columns["x"].sum() == 450


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.jsonl", "t.xlsx", "t.parquet", "parts"])
def test_a_look_at_a_table_reads_only_its_first_rows(name):
    frame = pd.DataFrame({"x": np.arange(900) / 4, "kind": ["a", "b", "c"] * 300})
    if name == "parts":
        Path(name).mkdir()
        for number in range(6):
            frame[150 * number :][:150].to_parquet(f"parts/part-{number}.parquet")
    else:
        {
            ".jsonl": lambda: frame.to_json(name, orient="records", lines=True),
            ".xlsx": lambda: frame.to_excel(name, index=False),
            ".parquet": lambda: frame.to_parquet(name, row_group_size=100),
        }.get(Path(name).suffix, lambda: frame.to_csv(name, index=False))()
    found = read(name, most_cells=500)
    assert 250 <= (count := len(found["x"])) < 400
    assert found == frame[:count].to_dict("list")


def test_a_null_in_place_of_an_object_leaves_its_members_empty():
    Path("t.jsonl").write_text('{"a": {"x": "p"}, "b": 1}\n{"a": null, "b": "2"}\n')
    assert read("t.jsonl") == {"a.x": ["p", ""], "b": [1, 2]}

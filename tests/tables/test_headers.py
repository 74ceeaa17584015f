"""What stands around a table's header, files without one, and other encodings."""

from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from support import shared_data
from trainrig import ConfigError, DataError
from trainrig.datasets.table import TableDataLoader
from trainrig.io.tables import ReadOptions, headerless_width, read_table

ROWS = "0.0,1.5,7\n0.5,2.5,8\n1.0,3.5,9\n"
CLEAN = f"time,pressure,flow\n{ROWS}"
VALUES = {"time": [0, 0.5, 1], "pressure": [1.5, 2.5, 3.5], "flow": [7, 8, 9]}


def read(text, landmarks=(), **options):
    Path("t.csv").write_bytes(text.encode(options.get("encoding", "utf-8")))
    return read_table(Path("t.csv"), ["id"], {}, landmarks, options=ReadOptions(**options))


def values(table):
    return {name: column.tolist() for name, column in table.columns.items()}


def two_columns(text):
    return "".join(",".join(line.split(",")[:2]) + "\n" for line in text.splitlines())


@pytest.mark.parametrize("landmarks", [[], ["pressure"]])
@pytest.mark.parametrize("width", [2, 3])
@pytest.mark.parametrize("units", ["", "s,bar,l/min\n"])
@pytest.mark.parametrize(
    "block",
    [
        "id,P1\nProgram,12\n\n",
        "id,P1\nProgram,12\n",
        "Trial\nid,P1,\nProgram,12,\n,,\n",
        "# id: P1\n# Program = 12\n",
    ],
)
def test_lines_above_the_header_are_metadata_and_a_row_below_it_units(
    block, units, width, landmarks
):
    text = f"{block}time,pressure,flow\n{units}{ROWS}"
    table = read(text if width == 3 else two_columns(text), landmarks)
    assert table.metadata == {"id": "P1", "Program": "12"}
    assert values(table) == dict(list(VALUES.items())[:width])
    assert list(table.units.values()) == units.replace(",", " ").split()[:width]


def test_a_long_block_of_metadata_may_outnumber_the_rows():
    table = read("".join(f"key {n};{n},5\n" for n in range(60)) + CLEAN.replace(",", ";"))
    assert (values(table), table.metadata["key 59"]) == (VALUES, "59,5")


def test_units_may_be_in_brackets_and_reach_the_fields():
    Path("t.csv").write_text("id,x,site,y\n,[counts],-,[N m]\na,1,p,2\nb,3,q,4\n")
    loader = TableDataLoader("t.csv", target="y", validation_split=0)
    assert {name: field.unit for name, field in loader.fields.items()} == {
        "x": "counts",
        "site": "",
        "y": "N m",
    }
    assert loader.source.locate(1).endswith("line 4)")


@pytest.mark.parametrize("first", ["oops,,", "?,?,?", "NA,NA,NA", "s,1,", "m,m,a"])
def test_a_faulty_first_record_is_not_taken_for_units(first):
    table = read(f"x,y,site\n{first}\n1,2,a\n3,4,b\n")
    assert (len(table), table.units) == (3, {})


def test_a_row_of_dashes_says_that_there_are_no_units():
    table = read(f"time,pressure,flow\n-,,-\n{ROWS}")
    assert (values(table), table.units) == (VALUES, {})


def test_a_sheet_has_metadata_and_units_too():
    book = openpyxl.Workbook()
    for row in (["Machine", "M4"], ["x", "y", "z"], ["s", "°C", None], [1, 2, 3], [4, 5, 6]):
        book.active.append(row)
    book.save("t.xlsx")
    table = read_table(Path("t.xlsx"))
    assert (table.metadata, table.units) == ({"Machine": "M4"}, {"x": "s", "y": "°C"})
    assert values(table) == {"x": [1, 4], "y": [2, 5], "z": [3, 6]}

    book.active.delete_rows(1, 3)
    book.save("t.xlsx")
    named = read_table(Path("t.xlsx"), options=ReadOptions(column_names=list("xyz")))
    assert values(named) == values(table)
    with pytest.raises(DataError, match="has 3 columns, but column_names names 2"):
        read_table(Path("t.xlsx"), options=ReadOptions(column_names=list("yz")))


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "   "])
@pytest.mark.parametrize("top", ["", "\ufeff", "Trial 7\n\n", "Time,pressure,flow\n"])
def test_column_names_name_a_file_with_or_without_a_header(top, separator):
    table = read((top + ROWS).replace(",", separator), ["time"], column_names=list(VALUES))
    assert values(table) == VALUES


def test_a_file_without_a_header_asks_for_names_and_they_must_fit():
    for text in (ROWS, ROWS.replace(",", " ")):
        with pytest.raises(DataError, match=r"no header.*column_names"):
            read(text)
    for names in ("ab", "abcd"):
        with pytest.raises(DataError, match="line 1: the row has 3 cells, but column_names names"):
            read(ROWS, column_names=list(names))


def test_runs_of_spaces_part_columns_but_not_the_cells_of_a_single_one():
    assert values(read("  " + CLEAN.replace(",", "   ").replace("\n", " \n  "))) == VALUES
    assert values(read('x site\n1 "north hall"\n2 b\n')) == {
        "x": [1, 2],
        "site": ["north hall", "b"],
    }
    assert values(read("weight\n14 044\n15 000\n")) == {"weight": [14044, 15000]}
    with pytest.raises(DataError, match="line 5: the row has 2 cells"):
        read(CLEAN.replace(",", " ") + "1.5 2.5  \n")


def test_the_turbofan_files_read_as_numpy_reads_them():
    path = shared_data("turbofan") / "test_FD001.txt"
    names = [f"c{n}" for n in range(26)]
    table = TableDataLoader(path, column_names=names).source.table
    np.testing.assert_array_equal(np.stack(list(table.columns.values()), 1), np.loadtxt(path))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("separator", [";", " "])
def test_a_named_encoding_is_used_and_none_is_guessed(encoding, separator):
    table = read("Größe;Farbe\n1;grün\n2;weiß\n".replace(";", separator), encoding=encoding)
    assert values(table) == {"Größe": [1, 2], "Farbe": ["grün", "weiß"]}
    with pytest.raises(DataError, match=r"not UTF-8 text.*encoding"):
        TableDataLoader("t.csv")
    with pytest.raises(ConfigError, match="'ansi-1' is no encoding"):
        TableDataLoader("t.csv", encoding="ansi-1")


def with_decimal_commas(text, separator):
    return text.replace(",", separator).replace(".", ",")


@pytest.mark.parametrize("separator", [";", "\t", "|"])
def test_commas_in_the_names_and_in_the_numbers_do_not_part_the_columns(separator):
    text = f"Time, s{separator}Force, kN\n" + with_decimal_commas(two_columns(ROWS), separator)
    assert values(read(text)) == {"Time, s": VALUES["time"], "Force, kN": VALUES["pressure"]}
    assert list(read(text, table_rules=2).columns) == ["Time", f"s{separator}Force", "kN"]


@pytest.mark.parametrize("title", ["", "Press 4, line 2, early shift, Maier\n"])
def test_columns_parted_by_spaces_may_have_decimal_commas(title):
    assert values(read(title + with_decimal_commas(CLEAN, "  "))) == VALUES
    assert values(read("net mass,n\n14 044,5\n15 100,6\n")) == {
        "net mass": [14044, 15100],
        "n": [5, 6],
    }


@pytest.mark.parametrize("separator", [";", " "])
def test_a_first_row_with_decimal_commas_is_no_header(separator):
    text = with_decimal_commas(two_columns(ROWS), separator)
    with pytest.raises(DataError, match="column_names"):
        read(text)
    assert headerless_width(Path("t.csv"), ReadOptions()) == 2
    named = read(text, column_names=["time", "pressure"])
    assert values(named) == {"time": VALUES["time"], "pressure": VALUES["pressure"]}


def test_one_column_with_decimal_commas_needs_its_mark_named():
    with pytest.raises(DataError, match="decimal_mark"):
        read("force\n1,5\n2,25\n3\n")
    assert values(read("force\n1,5\n2,25\n3\n", decimal_mark=",")) == {"force": [1.5, 2.25, 3]}
    assert values(read("a,b\n1,5\n2,25\n", decimal_mark=",")) == {"a": [1, 2], "b": [5, 25]}


@pytest.mark.parametrize("units", ["", "s,bar,l/min\n"])
@pytest.mark.parametrize(
    "notes", ["# press 4, line 2, Maier\n", "Part,4711,\nTarget,12.5,kN\nDate,01.02.2024,13:05\n\n"]
)
def test_notes_as_wide_as_the_table_are_not_its_header(notes, units):
    assert values(read(f"{notes}time,pressure,flow\n{units}{ROWS}")) == VALUES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (",force\n0,1.5\n1,2.5\n", {"force": [1.5, 2.5]}),
        ("Part;4711\nt;F\n0,1;5\n0,2;6\n", {"t": [0.1, 0.2], "F": [5, 6]}),
        ("time;4711\ns;kN\n0,1;5\n0,2;6\n", {"time": [0.1, 0.2], "4711": [5, 6]}),
    ],
)
def test_the_header_of_two_columns_is_found(text, expected):
    assert values(read(text)) == expected


@pytest.mark.parametrize("first", ["B,NA,1", "B,NA,none", "B,3,4\nREF,failed,failed"])
def test_a_record_without_numbers_is_not_taken_for_the_header(first):
    table = read(f"part,2019,2020\n{first}\n7,5,1\n8,6,2\n")
    assert (table.names, table.columns["part"][0]) == (["part", "2019", "2020"], "B")


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ("59,a|b\n94,c|d", ["x", "y"], {"x": [59, 94], "y": ["a|b", "c|d"]}),
        ("x,a;b\r1,c;d\r2,e;f\r", [], {"x": [1, 2], "a;b": ["c;d", "e;f"]}),
        ("a;b;m, kg\nc;d;1,5\n", [], {"a": ["c"], "b": ["d"], "m, kg": [1.5]}),
        ('"m, g",n\r\n3 375,74\r\n93 804,5', [], {"m, g": [3375, 93804], "n": [74, 5]}),
        ("7,2024-03-01 10:00\n", ["x", "y"], {"x": [7], "y": [datetime(2024, 3, 1, 10)]}),
    ],
)
def test_other_separators_within_cells_do_not_part_the_columns(text, names, expected):
    assert values(read(text, column_names=names)) == expected


def test_rows_that_either_commas_or_spaces_may_part_need_the_decimal_mark():
    text, names = "4 125,65\n52 523,5\n", ["a", "b"]
    with pytest.raises(DataError, match="commas or spaces may part the columns"):
        read(text, column_names=names)
    for mark, first in {".": [4125, 52523], ",": [4, 52]}.items():
        assert values(read(text, column_names=names, decimal_mark=mark))["a"] == first


@pytest.mark.parametrize(
    ("header", "delimiter"),
    [
        ("time pressure flow", " "),
        ("time, pressure, flow", " "),
        ("time,pressure,flow", ","),
        ("run 4, Maier\ntime\tpressure\tflow", "\t"),
        ("time pressure flow\ns bar l/min", " "),
    ],
)
def test_the_header_that_numpy_writes_loses_its_hash(header, delimiter):
    np.savetxt("n.txt", np.transpose([*VALUES.values()]), header=header, delimiter=delimiter)
    text = Path("n.txt").read_text()
    assert values(read(text)) == VALUES == values(read(text, column_names=[*VALUES]))


def test_a_hash_that_belongs_to_a_name_stays():
    assert read("# of parts,mass\n1,2\n").names == ["# of parts", "mass"]
    assert read("#,mass\n1,2\n").names == ["#", "mass"]
    assert read("# parts,mass\n1,2\n", ["# parts"]).names == ["# parts", "mass"]
    assert read("# time,mass\n1,2\n", table_rules=2).names == ["# time", "mass"]


@pytest.mark.parametrize("header", ["Zeit;Kraft", "time;F", "t;F\ns;kN"])
def test_a_note_of_two_words_above_a_time_or_units_is_not_the_header(header):
    table = read(f"Bediener;Maier\n{header}\n0,1;5\n0,2;6\n")
    assert table.metadata == {"Bediener": "Maier"}
    assert [*values(table).values()] == [[0.1, 0.2], [5, 6]]


def test_a_line_that_may_be_names_or_units_needs_the_names_given():
    text = "Bediener;Maier\nt;F\n0,1;5\n0,2;6\n"
    with pytest.raises(DataError, match=r"line 2: .* to \[t, F\] or to \[Bediener, Maier\]"):
        read(text)
    assert values(read(text, column_names=["t", "F"])) == {"t": [0.1, 0.2], "F": [5, 6]}
    assert read(text, column_names=["Bediener", "Maier"]).units == {"Bediener": "t", "Maier": "F"}
    assert read("time,heat\ns,F\n1,5\n").units == {"time": "s", "heat": "F"}
    assert read("Part,4711\nload,way\nt,mm\n1,5\n").units == {"load": "t", "way": "mm"}


def test_fortran_doubles_are_numbers_and_no_header():
    rows = "1.5D+03 1D3\n-.25d-1 2D3\n"
    assert values(read(f"x code\n{rows}")) == {"x": [1500, -0.025], "code": ["1D3", "2D3"]}
    assert read(f"x code\n{rows}", table_rules=2).kinds["x"] == "text"
    with pytest.raises(DataError, match="column_names"):
        read("1.5D+03 2.0D+00\n2.5D+03 3.0D+00\n")

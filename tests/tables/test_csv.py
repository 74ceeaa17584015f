"""CSV tables as users save them."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import write_rows
from trainrig import DataError
from trainrig.io.tables import read_table

CLEAN = "index,size,oiled,label\n7,1.5,True,NA\n42,-20.25,False,grün\n"
KINDS = {"index": "integer", "size": "number", "oiled": "boolean", "label": "text"}
EXPECTED = {
    "index": [7, 42],
    "size": [1.5, -20.25],
    "oiled": [True, False],
    "label": ["NA", "grün"],
}


def read(content, kinds=KINDS):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Path("t.csv"), ["index"], kinds)


SAME = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "capitals": CLEAN.replace("True", "TRUE").replace("False", "false"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "title": "Press trials, May\n\n" + CLEAN,
    "title that names the id": "Index\n" + CLEAN,
    "empty last column": CLEAN.replace("\n", ",\n"),
    "id as a float": CLEAN.replace("42,", "42.0,"),
    "decomposed": CLEAN.replace("ü", "u\u0308"),
}


@pytest.mark.parametrize("kinds", [KINDS, {}], ids=["declared", "inferred"])
@pytest.mark.parametrize("variant", SAME)
def test_a_table_saved_another_way_reads_the_same(variant, kinds):
    table = read(SAME[variant], kinds)
    assert {name: column.tolist() for name, column in table.columns.items()} == EXPECTED
    assert table.columns["oiled"].dtype == bool


def test_a_declared_switch_may_be_1_and_0():
    oiled = read(CLEAN.replace("True", "1").replace("False", "0")).columns["oiled"]
    np.testing.assert_array_equal(oiled, [True, False], strict=True)


REFUSED = {
    "utf-16": (CLEAN.encode("utf-16"), "Save this file as UTF-8"),
    "utf-16 without a mark": ("index,size\n1,2\n".encode("utf-16-be"), "UTF-16 .*encoding="),
    "latin-1": (CLEAN.encode("latin-1"), "Save this file as UTF-8"),
    "zeroed end": (CLEAN + "\0" * 9, "damaged or not text"),
    "repeated id": (CLEAN + "0042,1,True,x\n", "line 4: duplicate id 42; it is also on line 3"),
    "repeated header": (CLEAN.replace("label", "Size"), "line 1: the header has size twice"),
    "short row": (CLEAN + "\n8,1\n", "line 5: the row has 2 cells, but the header has 4"),
    "bare decimal comma": (CLEAN.replace("1.5", "1,5"), "line 2: the row has 5 cells"),
    "text for a number": (CLEAN.replace("1.5", "1.5 mm"), "line 2: '1.5 mm' in column 'size'"),
    "word for a switch": (CLEAN.replace("False", "maybe"), "line 3: 'maybe' .* true or false"),
    "thousands": (CLEAN.replace("1.5", '"1,500"'), "line 2: '1,500' .* could be thousands"),
    "no id": (CLEAN.replace("42,", ","), "line 3: '' is not a usable id"),
    "no id column": (CLEAN.replace("index", "part"), "no header with the id column 'index'"),
    "open quote": (CLEAN.replace("NA", '"NA'), "line 2: .*quote"),
    "empty": ("", "no header"),
}


@pytest.mark.parametrize("variant", REFUSED)
def test_a_faulty_table_is_refused_by_line_and_cause(variant):
    content, message = REFUSED[variant]
    with pytest.raises(DataError, match=rf"t\.csv.*{message}"):
        read(content)


def test_whole_numbers_beyond_a_floats_precision_stay_apart():
    table = read("index,serial\n0,9007199254740993\n1,9007199254740992\n", {})
    assert table.columns["serial"].tolist() == [2**53 + 1, 2**53]


@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.text('ab,;"\n\t |', min_size=1)), min_size=1)
)
def test_whatever_the_csv_module_writes_is_read_back(rows):
    write_rows("t.csv", [{"index": n, "x": x, "note": t} for n, (x, t) in enumerate(rows)])
    table = read_table(Path("t.csv"), ["index"], {"x": "number", "note": "text"})
    assert table.columns["x"].tolist() == [x for x, _ in rows]
    assert table.columns["note"].tolist() == [text.strip() for _, text in rows]


def test_ids_come_out_as_written_and_match_by_their_value():
    table = read(CLEAN.replace("42,", "00042,"), {})
    assert (table.ids.tolist(), table.keys.tolist()) == (["7", "00042"], [7, 42])


def test_a_long_table_may_repeat_its_ids():
    Path("t.csv").write_text("run,x,note\na,1,?\nb,2,?\na,3,?\n")
    table = read_table(Path("t.csv"), ["run"], names=["x"], unique_ids=False)
    assert (table.ids.tolist(), list(table.loaded)) == (["a", "b", "a"], ["run", "x"])


def test_a_row_is_kept_whichever_of_its_columns_are_read():
    Path("t.csv").write_text("x,y\n1,2\n,3\n,\n\n4,5\n")
    table = read_table(Path("t.csv"), names=["x"])
    assert [table.locate(row)[-1] for row in range(len(table))] == ["2", "3", "6"]
    assert table.columns["y"].tolist() == [2, 3, 5]


@pytest.mark.parametrize("landmarks", [[], ["y"]])
@pytest.mark.parametrize("title", ["", "Trials, May\n\n", "Trials;;\n;;\n", "sep=;\n"])
def test_the_header_is_found_without_an_id_and_not_mistaken_for_a_row(title, landmarks):
    Path("t.csv").write_text(f"{title}x;country;y\n1,5;ID;2,5\n2,5;FR;3,5\n")
    table = read_table(Path("t.csv"), ["id"], {}, landmarks)
    assert (table.names, table.columns["y"].tolist()) == (["x", "country", "y"], [2.5, 3.5])


def test_text_far_below_plain_decimals_is_named():
    table = read("index,x\n" + "".join(f"{n},0.5\n" for n in range(99)) + "99,oops\n", {})
    assert "line 101: 'oops'" in table.doubts["x"]


ROWS = "".join(f"p{n},{n}.5,{n % 3 + 1}\n" for n in range(8))


@pytest.mark.parametrize(
    "last", ["Total,32,15", "p8,32.0,15", "Summe,,15", "z,32,1.875", "Mean,4,"]
)
def test_a_last_row_that_totals_the_others_is_refused(last):
    with pytest.raises(DataError, match="line 10: the last row totals the others"):
        read(f"index,x,y\n{ROWS}{last}\n", {}).refuse_totals()


@pytest.mark.parametrize(
    "content",
    [
        "index,x\n0,1\n1,2\n2,3\n",
        f"index,x,y\n{ROWS}Total,8.5,3\n",
        "index,x\n" + "".join(f"{n},{x}\n" for n, x in enumerate([1, -1, 1, -1, 1, -1, 1, 1])),
    ],
)
def test_a_last_row_that_is_a_sum_by_chance_is_a_record(content):
    table = read(content, {})
    table.refuse_totals()
    assert len(table) == content.count("\n") - 1


@pytest.mark.parametrize("separator", ",;")
def test_a_name_in_the_header_may_be_wrapped_over_two_lines(separator):
    table = read('"size\n(mm)",index\n1,7\n3,8\n'.replace(",", separator), {})
    assert (table.ids.tolist(), table.columns["size\n(mm)"].tolist()) == ([7, 8], [1, 3])

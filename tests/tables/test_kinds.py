"""What the cells of a column are taken for."""

from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from trainrig import ConfigError, DataError
from trainrig.io.tables import ReadOptions, read_table

NAN = float("nan")


def read(cells, kind=None, *, separator=";", beside="a", **options):
    rows = [f'"{cell}"{separator}{beside}' for cell in cells]
    Path("t.csv").write_text("\n".join([f"x{separator}other", *rows]), encoding="utf-8")
    kinds = {"x": kind} if kind else {}
    table = read_table(Path("t.csv"), [], kinds, ["x"], options=ReadOptions(**options))
    table.refuse_doubts("x")
    return table.columns["x"]


@pytest.mark.parametrize("space", [" ", "\xa0", "\u202f", "\u2009", "\u2007", "'", "\u2019"])
def test_thousands_set_off_by_any_space_or_apostrophe_are_numbers(space):
    cells = [cell.replace(" ", space) for cell in ("14 044", "950", "-1 200 300,5")]
    assert read(cells).tolist() == [14044, 950, -1200300.5]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "1,234,567", "12"], [1234, 1234567, 12]),
        (["1.234", "1.234,5", "0,5"], [1234, 1234.5, 0.5]),
        (["1,234.5", "2,000", "0.25"], [1234.5, 2000, 0.25]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "2,500"], [1.234, 2.5]),
        (["\N{MINUS SIGN}1,5", "+2", "1E3", "inf"], [-1.5, 2, 1000, np.inf]),
        (["9223372036854775000", "1"], [2**63 - 808, 1]),
    ],
)
def test_a_mark_means_what_the_column_shows_it_to_mean(cells, expected):
    assert read(cells).tolist() == expected


@pytest.mark.parametrize(
    ("cells", "separator", "beside"),
    [
        (["1,234", "950", "12,500"], ";", "0.5"),
        (["1,234", "950", "12,500"], ";", "a"),
        (["1,234", "12,501"], ";", "0.5"),
        (["1.234", "950", "12.501"], ";", "0,5"),
        (["1.234", "950", "12.501"], "\t", "0,5"),
        (["1,234", "950"], ",", "0.5"),
    ],
)
def test_a_mark_that_may_separate_thousands_is_never_taken_for_a_decimal(cells, separator, beside):
    with pytest.raises(DataError, match=r"line 2: '1.234' .* could be thousands"):
        read(cells, separator=separator, beside=beside)


@pytest.mark.parametrize("cells", [["038", "0038", "38", ""], ["1" * 25, "1" * 24 + "2"]])
def test_digits_that_a_number_would_not_keep_are_codes(cells):
    assert read(cells).tolist() == cells


def test_padded_numbers_are_numbers_if_declared_or_not_whole():
    assert read(["038", "7"], "integer").tolist() == [38, 7]
    assert read(["01,5", "02"]).tolist() == [1.5, 2]


def test_a_label_is_the_same_with_any_kind_of_space():
    cells = ["not ok", "not\xa0ok", "not\u202fok\xa0", "\u200bnot ok"]
    assert set(read(cells).tolist()) == {"not ok"}


@pytest.mark.parametrize("cells", [["1", "2", "?"], ["1", "?", "?", "-"], ["1.5", "2", "#DIV/0!"]])
def test_a_placeholder_among_numbers_is_refused_with_an_offer(cells):
    with pytest.raises(DataError, match=r"line [34]: .* not a plain number.*missing_values"):
        read(cells)


def test_missing_values_are_empty_in_every_kind_of_column():
    options = {"missing_values": ["?", "-999"]}
    np.testing.assert_array_equal(read(["1", "?", "-999,0", "NA"], **options), [1, NAN, NAN, NAN])
    np.testing.assert_array_equal(read(["0.5", "-999.0"], **options), [0.5, NAN])
    np.testing.assert_array_equal(read(["TRUE", "?", "false"], **options), [1, NAN, 0])
    assert read(["a", "?", "NA", "-999.0"], **options).tolist() == ["a", "", "NA", ""]
    assert read(["2024-03-14", "?"], **options).tolist() == [datetime(2024, 3, 14), None]


@pytest.mark.parametrize("kind", [None, "date"])
@pytest.mark.parametrize(
    "cell",
    [
        *("2024-03-14", "2024/3/14", "14.03.2024", "14.3.2024", "14.03.24", "14 Mar 2024"),
        *("14-MAR-24", "March 14, 2024", "Thursday, 14th March 2024", "14/03/2024", "3/14/2024"),
        *("3/14/24", "14-03-2024", "2024-03-14T00:00:00Z", "2024-03-14 01:30+01:30"),
        *("3/14/2024 12:00 AM", "2024-03-13T19:00:00.000-0500"),
    ],
)
def test_a_date_is_the_same_however_it_is_written(cell, kind):
    assert read([cell, ""], kind).tolist() == [datetime(2024, 3, 14), None]


def test_times_keep_their_fractions_and_their_half_of_the_day():
    assert read(["14.03.2024 13:05:09,123456", "14 Mar 2024 1:05 pm"]).tolist() == [
        datetime(2024, 3, 14, 13, 5, 9, 123456),
        datetime(2024, 3, 14, 13, 5),
    ]
    assert read(["13:05:09"]).tolist() == [datetime(1970, 1, 1, 13, 5, 9)]


def test_one_clear_date_settles_the_order_for_its_column():
    assert read(["03/04/2024", "13/04/2024"])[0] == np.datetime64("2024-04-03")
    assert read(["03/04/2024", "04/13/2024"])[0] == np.datetime64("2024-03-04")


def test_dates_that_may_start_with_day_or_month_need_a_format():
    cells = ["03/03/2024", "03/04/2024"]
    with pytest.raises(DataError, match=r"line 3: '03/04/2024' .*date_format"):
        read(cells)
    assert read(cells, date_format="%d/%m/%Y")[1] == np.datetime64("2024-04-03")
    assert read(cells, date_format={"x": "%m/%d/%Y"})[1] == np.datetime64("2024-03-04")
    assert read(["2024-03-04"], "date", date_format="%d/%m/%Y")[0] == np.datetime64("2024-03-04")


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["2024-02-28", "2024-02-29", "2024-02-30"], {}),
        (["13/04/2024", "14/04/2024", "04/15/2024"], {}),
        (["03/04/2024", "04/04/2024", "04/15/2024"], {"date_format": "%d/%m/%Y"}),
        (["2024-02-28", "2024-02-29", "soon"], {}),
        (["", "", "03.14.2024"], {}),
        (["", "", "14. März 2024"], {}),
    ],
)
def test_a_cell_that_is_no_date_among_dates_is_refused(cells, options):
    with pytest.raises(DataError, match=f"line 4: '{cells[2]}' in column 'x' is not a date"):
        read(cells, **options)


def test_a_format_gives_its_order_to_dates_with_a_time_or_a_short_year():
    found = read(["03/04/2024", "03/04/2024 10:00", "3-4-24"], date_format="%d/%m/%Y").tolist()
    assert found == [datetime(2024, 4, 3, hour) for hour in (0, 10, 0)]


def test_a_named_mark_settles_a_column_unless_the_file_contradicts_it():
    assert read(["1.234", "950"], thousands_mark=".").tolist() == [1234, 950]
    assert read(["1,234", "950", "12,500"], decimal_mark={"x": ","}).tolist() == [1.234, 950, 12.5]
    assert read(["1.234", "0.5"], thousands_mark=".").tolist() == [1.234, 0.5]
    stored_then_overridden = {"thousands_mark": {"x": "."}, "decimal_mark": "."}
    assert read(["1.234"], **stored_then_overridden).tolist() == [1.234]
    for options in ({"thousands_mark": ".", "beside": "0.5"}, {"decimal_mark": ","}):
        with pytest.raises(DataError, match=r"could be thousands.*thousands_mark"):
            read(["1.234"], **options)


def test_a_format_that_is_none_is_refused():
    with pytest.raises(ConfigError, match="date_format: 'DD/MM/YYYY' is no strptime format"):
        read(["03/04/2024"], date_format="DD/MM/YYYY")


@pytest.mark.parametrize(
    "cells", [["1.2.10", "1.3.0"], ["45-34-56", "77-88-99"], ["1:10", "1:20"], ["May", "June"]]
)
def test_labels_that_resemble_dates_stay_text(cells):
    assert read(cells).tolist() == cells


def test_the_first_version_of_the_rules_reads_as_it_did():
    assert read(["2024-03-14"], table_rules=1).tolist() == ["2024-03-14"]
    assert read(["038", "7"], table_rules=1).tolist() == [38, 7]
    assert read(["14 044", "a\xa0b"], table_rules=1).tolist() == ["14 044", "a\xa0b"]
    assert read(["1,234", "950"], beside="0.5", table_rules=1).tolist() == [1.234, 950]


@pytest.mark.parametrize("form", ["${}.50", "{} %", "{},5 €", "-{} mm", "{}.1kg"])
def test_numbers_with_a_unit_are_never_categories(form):
    with pytest.raises(DataError, match=r"line 2: .* is a number with a unit"):
        read([form.format(n) for n in range(30)])


@pytest.mark.parametrize("cells", [["5 mm", "7.5 mm"] * 20, [f"{n}A" for n in range(30)]])
def test_a_few_sizes_and_numbered_places_are_labels(cells):
    assert read(cells).tolist() == cells

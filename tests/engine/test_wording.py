"""Numbers and scores are written as a person would write them."""

import pytest

from trainrig.formatting import measured, percent


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (34350.2, "34,350"),
        (-1234567.8, "-1,234,568"),
        (1234.56, "1,235"),
        (999.96, "1,000"),
        (0.48362, "0.4836"),
        (0.00001234, "0.00001234"),
        (2.5e-9, "2.5e-09"),
        (-0.0, "0"),
        (float("nan"), "nan"),
    ],
)
def test_a_number_keeps_four_digits_and_has_no_exponent_while_it_can_be_read(value, text):
    assert measured(value) == text


def test_fewer_digits_round_no_whole_digit_away():
    assert measured(312.0, digits=2) == "312"


@pytest.mark.parametrize(
    ("share", "text"),
    [(0.9561, "95.6%"), (0.9996, "99.96%"), (0.00003, "0.003%"), (0, "0%"), (1, "100%")],
)
def test_a_share_is_never_rounded_to_none_or_all(share, text):
    assert percent(share) == text

"""Dates, as people save them, split a table into the same periods."""

from datetime import date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wilds_icon.data.readers.periods import split_by_time
from wilds_icon.errors import DataWarning, UserError

FORMS = [
    "%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y",
    "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%A, %d %B %Y", "%Y-%m-%dT%H:%M:%S.%f+05:30",
    "%Y-%m-%d %H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%Y%m%d%H%M%S", "%d%b%Y",
]  # fmt: skip


def periods(cells, every=None, time_format=None):
    found = split_by_time(cells, every, time_format, "the column day")
    return [(period.name, period.rows.tolist()) for period in found]


@pytest.mark.parametrize("form", FORMS)
@given(st.lists(st.datetimes(datetime(1990, 1, 1), datetime(2060, 1, 1)), max_size=3))
def test_each_form_gives_the_days_that_were_written(form, times):
    times = [*times, datetime(2024, 3, 31, 23, 30)]  # which tells the day from the month
    days = [time.date().isoformat() for time in times]
    wanted = [(x, [row for row, day in enumerate(days) if day == x]) for x in sorted(set(days))]
    assert periods([time.strftime(form) for time in times], "day") == wanted


@pytest.mark.parametrize(
    ("cell", "every", "name"),
    [
        ("2024-12-30", "week", "2025-W01"),
        ("2024-12-29", "week", "2024-W52"),
        ("2024-W09", "week", "2024-W09"),
        ("2024-06-30", "quarter", "2024-Q2"),
        ("Q3 2024", "quarter", "2024-Q3"),
        ("2024", "year", "2024"),
        ("2024-03", None, "2024-03"),
        ("202403", None, "2024-03"),
        ("03/2024", None, "2024-03"),
        ("March 2024", None, "2024-03"),
        ("1st Sept 2024", None, "2024-09"),
        ("1711843200", "day", "2024-03-31"),
        ("1711843200000", "day", "2024-03-31"),
        (str(date(2024, 3, 31)), "year", "2024"),
    ],
)
def test_periods_are_named(cell, every, name):
    assert periods([cell], every) == [(name, [0])]


def test_plain_numbers_are_periods_in_their_own_order():
    assert periods(["10", "9", "10.0"]) == [("9", [1]), ("10", [0, 2])]


def test_an_ambiguous_date_is_refused_only_where_it_matters():
    cells = ["01/02/2024", "01/03/2024"]
    with pytest.raises(UserError, match="--time_format %d/%m/%Y or --time_format %m/%d/%Y"):
        periods(cells)
    assert periods(cells, None, "%d/%m/%Y") == [("2024-02", [0]), ("2024-03", [1])]
    assert periods(cells, "year") == [("2024", [0, 1])]


@pytest.mark.parametrize("cell", ["soon", "2024-02-30", "45000", "12/25/2024"])
def test_a_cell_that_is_no_date_like_the_others_is_named(cell):
    with pytest.raises(UserError, match=f'"{cell}" is no date'):
        periods(["25/12/2024", "26/12/2024", cell], "month")


def test_rows_without_a_date_are_left_out_with_a_warning():
    with pytest.warns(DataWarning, match="2 rows have no date"):
        assert periods(["", "2024-03-01", "NA"]) == [("2024-03", [1])]

"""Splits a table's rows into days, weeks, months, quarters or years, by a column of dates.

A row belongs to the day that is written in it: the time of day and any time zone are ignored.
"""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import NamedTuple

import numpy as np
import pandas as pd

from wilds_icon.data.readers.cells import MISSING, is_plain_number
from wilds_icon.errors import DataWarning, UserError

TIME_OF_DAY = r"(?i)(T|,? +(at )?)\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(Z|UTC|GMT)?[-+\d: ]*$"
# Tried in turn, once every mark between the parts has become a space.
YEAR_FIRST = ("%Y %m %d", "%Y %m", "%Y %b %d", "%Y %B %d", "%Y %b", "%Y %B")
NAMED_MONTH = [
    form.replace("M", month).replace("Y", year)
    for form in ("%d M Y", "M %d Y", "M Y")
    for month in ("%b", "%B")
    for year in ("%Y", "%y")
]
DIGITS = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
YEARS = range(1900, 2200)
MOST_NUMBERS = 1000


class Period(NamedTuple):
    """Some `rows` of a table. `first` and `last` are their days as ordinals, or their number."""

    name: str
    rows: np.ndarray
    first: float
    last: float


def split_by_time(
    cells: Sequence[str], every: str | None, time_format: str | None, where: str
) -> list[Period]:
    """Group the rows by period, the earliest first. Messages call the column `where`.

    Without `every`, dates go by month, and each plain number, such as a week's, is a period.
    """
    texts = pd.Series(cells, dtype="string[pyarrow]")
    if not time_format:
        texts = texts.str.replace(TIME_OF_DAY, "", regex=True)
    codes, values = pd.factorize(texts.mask(texts.str.lower().isin([*MISSING, "nat"])))
    values = values.tolist()
    if not values:
        raise UserError(f"There are no dates in {where}. Fill them in.")
    if undated := int((codes < 0).sum()):
        message = f"{undated:,} rows have no date in {where}, and are left out."
        warnings.warn(message, DataWarning, stacklevel=2)
    if not (every or time_format) and _only_count(values):
        times = np.array([float(value.replace(",", ".")) for value in values])
        names = [np.format_float_positional(time, trim="-") for time in times]
    else:
        days = _days(values, every or "month", time_format, where)
        times = np.array([day.toordinal() for day in days], float)
        names = [period_of(day, every or "month") for day in days]
    places, distinct = pd.factorize(np.array(names, object))
    groups = pd.Series(codes).groupby(np.where(codes < 0, -1, places[codes])).indices
    periods = [
        Period(distinct[place], rows, times[codes[rows]].min(), times[codes[rows]].max())
        for place, rows in groups.items()
        if place >= 0
    ]
    return sorted(periods, key=lambda period: period.first)


def period_of(day: date, every: str) -> str:
    """Name a day's period. A week runs from Monday, and is numbered as ISO 8601 says."""
    if every == "quarter":
        return f"{day.year}-Q{(day.month + 2) // 3}"
    return day.strftime({"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}.get(every, "%Y"))


def _only_count(values: Sequence[str]) -> bool:
    """Say whether these are a few numbers, and too short to be dates."""
    return len(values) <= MOST_NUMBERS and all(len(x) < 5 and is_plain_number(x) for x in values)


def _days(values: Sequence[str], every: str, time_format: str | None, where: str) -> list[date]:
    """Read each value with the day first and with the month first, and keep the order that fits."""
    readings = [[_day(x, time_format, order) for x in values] for order in ("%d %m", "%m %d")]
    fitting = [[day for day in days if day] for days in readings if all(days)]
    if not fitting:
        value = values[min(readings, key=lambda days: days.count(None)).index(None)]
        raise UserError(
            f'In {where}, "{value[:60]}" is no date in the form of '
            f"{time_format or 'the others, or in any that we know'}. Write it as in 2024-03-31, or "
            f"give the form, as in --time_format %d.%m.%Y"
        )
    for value, *days in zip(values, *fitting, strict=True):
        if days[0] != days[-1] and period_of(days[0], every) != period_of(days[-1], every):
            form = re.sub(r"\d+(\D+)\d+(\D+)(\d+)", r"%d\1%m\2", value)
            form += "%Y" if re.search(r"\d{4}", value) else "%y"
            other = form.replace("%d", "%_").replace("%m", "%d").replace("%_", "%m")
            raise UserError(
                f'In {where}, "{value}" may have the day or the month first, and no other row '
                f"tells which. Add --time_format {form} or --time_format {other}"
            )
    return fitting[0]


def _day(text: str, time_format: str | None, order: str) -> date | None:
    """Read one date, or return None. `order` is that of day and month in one such as 3/4/2024."""
    if time_format:
        return _parsed(text, time_format) or _parsed(re.sub(TIME_OF_DAY, "", text), time_format)
    if re.fullmatch(r"\d{9,10}(\.\d+)?|\d{13}", text):  # seconds since 1970, or their thousandths
        return datetime.fromtimestamp(int(text.split(".")[0][:10]), UTC).date()
    if text.isdigit():
        return _parsed(text, DIGITS.get(len(text), ""))
    if found := re.fullmatch(r"(?i)(\d{4})\W?Q([1-4])|Q([1-4])\W?(\d{4})", text):
        return _parsed(f"{found[1] or found[4]} {3 * int(found[2] or found[3]) - 2}", "%Y %m")
    if found := re.fullmatch(r"(?i)(\d{4})\W?W(\d\d?)", text):
        return _parsed(f"{found[1]} {found[2]} 1", "%G %V %u")
    if re.fullmatch(r"\d\d?\. ?\d\d?\. ?\d+", text):  # no one puts the month first with points
        order = "%d %m"
    words = re.sub(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", text)
    words = " ".join(re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?i)\bsept\b", "sep", words)))
    forms = *YEAR_FIRST, f"{order} %Y", f"{order} %y", "%m %Y", *NAMED_MONTH
    return next(filter(None, (_parsed(words, form) for form in forms)), None)


def _parsed(text: str, form: str) -> date | None:
    with suppress(ValueError, re.error):
        if (day := datetime.strptime(text, form).date()).year in YEARS:
            return day
    return None

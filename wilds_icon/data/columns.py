"""Sorts a table's features into numbers and categories, and encodes them as one array."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.column_shift import warn_of_lost_columns
from wilds_icon.data.readers.cells import (
    BOOLEANS,
    LIST_TYPES,
    MISSING,
    are_image_paths,
    classify_cells,
    column_positions,
    decimal_marks_in,
    is_number,
    is_numeric,
    parse_columns,
    refuse_cell,
    texts_of,
)
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed

MAX_CATEGORIES = 100
FEW_VALUES = 12  # up to so many different values may be categories, whatever they look like
CHECKED_VALUES = 1000  # the different values that are checked for dates, ids and the like
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_OR_TIME = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?(\d\d){{1,2}}|\d{{4}}-(0\d|1[012])"
    rf"|([a-z]+,? )?(\d\d?\.?[- ]?{MONTH}[-, ]*\d{{2,4}}"
    rf"|{MONTH}[- ]\d+(st|nd|rd|th)?(,? \d{{4}})?))"
    r"([T ,]+\d\d?:\d\d.*)?|(\d+ days? )?\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)?",
    re.IGNORECASE,
)
AMOUNT = re.compile(r"[-+<>(]?[$€£¥]?\s?-?\d[\d.,\s]*([%$€£¥)]|[a-zµ°/]{1,6})?", re.IGNORECASE)
LEAVE_OUT = "choose the other columns with --feature_columns"
logger = logging.getLogger(__name__)


def survey_columns(features: pd.DataFrame, options: ReadOptions, where: str) -> list[dict]:
    """Describe each column of the labelled data, as JSON.

    Numbers are `{"name": name}`; categories also have `"categories"`, the commonest ones, sorted.
    A column that is neither is refused.
    """
    headers = [str(name) for name in features.columns]
    forced = set()
    for name in options.categorical_columns:
        if not (places := column_positions(headers, name)):
            raise UserError(
                f"--categorical_columns names {name}, which is not among the features of {where}: "
                f"{listed(headers)}."
            )
        forced.update(places)
    columns: list[dict] = []
    for place, (_, column) in enumerate(features.items()):
        chosen = place in forced or isinstance(column.dtype, pd.CategoricalDtype)
        if not chosen and _holds_numbers(column, where):
            columns.append({"name": headers[place]})
            continue
        codes, values = _factorize(column)
        counts: Counter[str] = Counter()
        for value, count in zip(values, np.bincount(codes).tolist(), strict=True):
            if value:
                counts[value] += count
        if not chosen:
            _check_categories(column, counts, where)
        counts = _merge_spellings(counts) if options.merge_categories else counts
        commonest = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES]
        _note_spellings(headers[place], commonest, where)
        columns.append({"name": headers[place], "categories": sorted(commonest)})
    return columns


def encode_columns(
    features: pd.DataFrame,
    columns: list[dict],
    options: ReadOptions,
    where: str,
    left_out: Sequence[str] = (),
    *,
    warn: bool = False,
) -> np.ndarray:
    """Return a float64 array with a column for each of `columns`, as `survey_columns` gave them.

    A cell becomes its number, or its category's position. It is NaN if it is missing or its
    category is unknown. The columns `left_out` are ignored. With `warn`, a warning names the
    columns that are far emptier than in the labelled data.
    """
    cells = _match_columns(features, [column["name"] for column in columns], left_out, where)
    encoded = np.empty((len(features), len(columns)))
    numeric = [place for place, column in enumerate(columns) if "categories" not in column]
    written, is_inherited = [cells[place] for place in numeric], "decimal" in options.inherited
    parsed = parse_columns(written, options.decimal, where, as_default=is_inherited)
    for place, numbers in zip(numeric, parsed, strict=True):
        if (huge := np.abs(numbers) > np.finfo(np.float32).max).any():
            cause = "is beyond 3.4e38, the largest number that a model reads. Correct or empty it."
            refuse_cell(cells[place], huge, where, cause)
        encoded[:, place] = numbers
    unknown: dict[int, list[str]] = {}
    for place, column in enumerate(columns):
        if "categories" in column:
            encoded[:, place], others = _category_codes(cells[place], column["categories"])
            unknown |= {place: others} if others else {}
    if unknown:
        logger.info(
            "Note: in %s, these categories count as missing, because the labelled data lacks them "
            "or has %d commoner ones: %s.",
            where,
            MAX_CATEGORIES,
            listed(f"{columns[i]['name']} ({listed(others)})" for i, others in unknown.items()),
        )
    if warn:
        warn_of_lost_columns(encoded, columns, unknown, where)
    return encoded


def has_decimal_commas(features: pd.DataFrame, columns: list[dict]) -> bool:
    """Say whether the columns of numbers unambiguously have a decimal comma."""
    names = {column["name"] for column in columns if "categories" not in column}
    return decimal_marks_in(cells for name, cells in features.items() if name in names) == {"comma"}


def _holds_numbers(column: pd.Series, where: str) -> bool:
    """Say whether every cell is a number or missing. Refuse a column where only most are."""
    if is_numeric(column):
        return True
    if column.dtype == object and any(isinstance(cell, (dict, *LIST_TYPES)) for cell in column):
        raise UserError(
            f"In {where}, the column {column.name} holds lists or objects. Give each value a "
            f"column of its own, or {LEAVE_OUT}."
        )
    number, other = classify_cells(column)
    if not other.any():
        return True
    different = column[number].nunique()
    if number.sum() > other.sum() or different > max(FEW_VALUES, column[other].nunique()):
        refuse_cell(
            column,
            other,
            where,
            f"is not a number, as other cells of the column are. Correct it, or, if they are all "
            f"categories, give --categorical_columns {column.name}.",
        )
    return False


def _factorize(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each cell's code, and the category that each code stands for."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return codes, [_category(text) for text in texts_of(pd.Series(values))]


def _category(text: str) -> str:
    """Spell a category as every format would: 1 for 1.0, true for TRUE, and "" if missing."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if text.lower() in BOOLEANS:
        return text.lower()
    return "" if text == "?" else re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", text)


def _check_categories(column: pd.Series, counts: Counter[str], where: str) -> None:
    """Refuse a column of dates, paths, amounts, sentences or ids."""
    name = column.name
    values = [value for value in counts if value.lower() not in MISSING][:CHECKED_VALUES]
    share = len(counts) / max(counts.total(), 1)

    def most(fitting: Iterable[object]) -> bool:
        return 2 * sum(map(bool, fitting)) > len(values)

    if column.dtype.kind in "mM" or most(map(DATE_OR_TIME.fullmatch, values)):
        what, fix = "dates or times", "Turn them into numbers, such as an age in days"
    elif are_image_paths(values):
        what, fix = "images' paths", f"To learn from the images, give --image_column {name}"
    elif len(counts) > FEW_VALUES and most(map(AMOUNT.fullmatch, values)):
        what, fix = "numbers with units", "Write the numbers alone"
    elif (share > 0.5 or len(counts) > MAX_CATEGORIES) and most(map(_is_sentence, values)):
        what, fix = "free text", f"To learn from the texts, give --text_column {name}"
    elif share > 0.9 and len(counts) > FEW_VALUES:
        what = "another value in nearly every row"
        fix = f"For ids give --id_column {name}, and for texts --text_column {name}"
    else:
        return
    example = f', such as "{values[0][:60]}"' if values else ""
    raise UserError(
        f"In {where}, the column {name} holds {what}{example}. {fix}. Or {LEAVE_OUT}, or, if these "
        f"are categories, give --categorical_columns {name}."
    )


def _is_sentence(text: str) -> bool:
    return len(text.split()) > 3 or (len(text) > 15 and not text.isascii())


def _group_alike(names: Sequence[str]) -> dict[str, list[int]]:
    """Group the positions of the names that have the same `class_key`."""
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[class_key(name)].append(place)
    return places


def _merge_spellings(counts: Counter[str]) -> Counter[str]:
    """Count the spellings of a word as its commonest one. Codes such as Aa and AA stay apart."""
    names = sorted(counts, key=lambda name: (-counts[name], name))
    merged = counts.copy()
    for key, places in _group_alike(names).items():
        first, *others = spellings = [names[place] for place in places]
        are_words = all(x in (x.lower(), x.upper(), x.title(), x.capitalize()) for x in spellings)
        if are_words and (len(key) > 2 or key == "no"):
            merged[first] += sum(merged.pop(name) for name in others)
    return merged


def _note_spellings(name: str, categories: list[str], where: str) -> None:
    alike = [places for places in _group_alike(categories).values() if len(places) > 1]
    if alike:
        groups = listed(" and ".join(categories[place] for place in places) for places in alike)
        logger.info("Note: in %s, the column %s keeps apart %s.", where, name, groups)


def _category_codes(column: pd.Series, categories: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return each cell's position among the categories, or NaN, and the unknown values."""
    exact = {category: place for place, category in enumerate(categories)}
    alike = {key: places[0] for key, places in _group_alike(categories).items() if len(places) == 1}
    codes, values = _factorize(column)
    places = [exact.get(value, alike.get(class_key(value))) if value else None for value in values]
    others = {value for value, place in zip(values, places, strict=True) if value and place is None}
    return np.array(places, np.float32)[codes], sorted(others)


def _match_columns(
    features: pd.DataFrame, names: list[str], left_out: Sequence[str], where: str
) -> list[pd.Series]:
    """Find the column with exactly each name, or else the only one with a similar name."""
    headers = [str(header) for header in features.columns]
    exact = {header: place for place, header in enumerate(headers)}
    claimed, by_key = {exact[name] for name in names if name in exact}, _group_alike(headers)
    places, absent = [], []
    for name in names:
        alike = [place for place in by_key.get(class_key(name), []) if place not in claimed]
        if name in exact or len(alike) == 1:
            places.append(exact[name] if name in exact else alike[0])
            claimed.add(places[-1])
        else:
            absent.append(name)
    if absent:
        raise UserError(
            f"{where} lacks these columns of the labelled data: {listed(absent)}. It has: "
            f"{listed(headers)}. Add them, or train on those that both have with --feature_columns."
        )
    extra = [x for place, x in enumerate(headers) if place not in claimed and x not in left_out]
    width = len(names) + len(left_out)
    if extra and {*names, *left_out} == set(map(str, range(width))) and all(map(is_number, extra)):
        raise UserError(
            f"{where} has {len(headers):,} features, but the labelled data has {width:,}. "
            f"Compute both in the same way."
        )
    if extra:
        logger.info(
            "Note: these columns of %s are not features of the labelled data, and are ignored: %s.",
            where,
            listed(extra),
        )
    cells = [column for _, column in features.items()]
    return [cells[place] for place in places]

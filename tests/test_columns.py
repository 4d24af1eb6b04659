"""Numbers and categories, from cells as people write them."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_array_equal

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.columns import encode_columns, survey_columns
from wilds_icon.data.readers.cells import parse_numbers
from wilds_icon.errors import UserError


def survey(columns, **flags):
    return survey_columns(pd.DataFrame(columns), ReadOptions(**flags), "old.csv")


def encode(old, new=None, **flags):
    columns = json.loads(json.dumps(survey(old, **flags)))
    return encode_columns(pd.DataFrame(new or old), columns, ReadOptions(**flags), "new.csv")


@pytest.mark.parametrize(
    ("cells", "decimal", "numbers"),
    [
        ([" 1.5 ", "\N{MINUS SIGN}2E-1", "+.5", "3."], "auto", [1.5, -0.2, 0.5, 3]),
        (["", "?", "NA", "n/a", "#N/A", "None", "-", ".", "7"], "auto", [nan] * 8 + [7]),
        (["1,234", "0,5", "1,5e2"], "auto", [1.234, 0.5, 150]),
        (["1,234", "0,125"], "auto", [1.234, 0.125]),
        (["1,234", "1,000,000", "12,34,567"], "auto", [1234, 1e6, 1234567]),
        (["1.234", "2,5"], "auto", [1234, 2.5]),
        (["1.234", "2.500"], "auto", [1.234, 2.5]),
        (["1,234"], "point", [1234]),
        (["1,234", "1.234"], "comma", [1.234, 1234]),
        ([1.234, "2,5", None], "comma", [1.234, 2.5, nan]),
    ],
)
def test_numbers_are_read_as_they_are_meant(cells, decimal, numbers):
    assert_array_equal(parse_numbers(cells, decimal, "a.csv"), numbers)


@given(
    cents=st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=40),
    marks=st.sampled_from([",.", ".,", " ,", "'.", "\N{NARROW NO-BREAK SPACE},"]),
)
def test_any_amount_comes_back_in_any_notation(cents, marks):
    cells = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    assert parse_numbers(cells, "auto", "a.csv").tolist() == [cent / 100 for cent in cents]


@pytest.mark.parametrize(
    ("cells", "decimal", "words"),
    [
        (["7", "1,234"], "auto", 'row 1 .*"1,234".*--decimal'),
        (["987", "1.234"], "auto", '"1.234".*--decimal'),
        (["1.5", "2,5"], "auto", '"2,5" is not a number with a decimal point'),
        (["1.5"], "comma", '"1.5" is not a number with a decimal comma'),
        (["1", "high"], "auto", '"high" is not a number'),
        (["1", "-Inf"], "auto", '"-Inf" is not a finite number'),
    ],
)
def test_a_doubtful_number_is_refused_by_its_value(cells, decimal, words):
    with pytest.raises(UserError, match=f"a.csv.*{words}"):
        parse_numbers(cells, decimal, "a.csv")


@pytest.mark.parametrize(("other", "number"), [("0.5", 1250), ("0,5", 1.25)])
def test_another_column_tells_the_decimal_mark(other, number):
    assert encode({"x": ["1,250"], "y": [other]}).tolist() == [[number, 0.5]]


def test_na_is_a_gap_among_numbers_and_a_category_among_words():
    old = {"x": ["1", "NA", "?", "4"], "region": ["NA", "EU", "?", ""]}
    assert survey(old) == [{"name": "x"}, {"name": "region", "categories": ["EU", "NA"]}]
    assert_array_equal(encode(old), [[1, 1], [nan, 0], [nan, nan], [4, nan]])


def test_columns_and_categories_match_by_name(caplog):
    caplog.set_level(logging.INFO, "wilds_icon")
    old = {"home_town": ["New_York", "Oslo", "Oslo"], "age": [1, 2, 3]}
    new = {"shoe": [0, 0, 0], "AGE": [4, 5, 6], "Home Town": ["oslo ", "Rome", "new york"]}
    assert_array_equal(encode(old, new), [[1, 4], [nan, 5], [0, 6]])
    assert "home_town (Rome)" in caplog.text
    assert "ignored: shoe" in caplog.text


def test_categories_that_differ_in_case_stay_apart():
    encoded = encode({"x": ["A", "a", "b"]}, {"x": ["a", "A", "B", "a."]})
    assert_array_equal(encoded[:, 0], [1, 0, 2, nan])


@pytest.mark.parametrize("flags", [{}, {"categorical_columns": ("x",)}])
def test_booleans_match_across_formats(flags):
    forms = [True, False, None], ["TRUE", "false", ""], pd.array([True, False, None], "boolean")
    for old in forms:
        for new in forms:
            assert_array_equal(encode({"x": old}, {"x": new}, **flags)[:, 0], [1, 0, nan])


def test_codes_are_categories_when_the_user_says_so():
    new = {"x": ["7.0", "1", "3"]}
    assert_array_equal(
        encode({"x": [1.0, 7, nan]}, new, categorical_columns=("X",))[:, 0], [1, 0, nan]
    )
    assert_array_equal(encode({"x": pd.Categorical([1, 7, None])}, new)[:, 0], [1, 0, nan])
    with pytest.raises(UserError, match="--categorical_columns names y"):
        survey(new, categorical_columns=("y",))


def test_only_the_commonest_categories_are_kept():
    names = [f"town{number:03}" for number in range(150)]
    assert survey({"x": names + names[50:]}) == [{"name": "x", "categories": names[50:]}]


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["7", "8", "<5"], 'row 2 .*"<5".*--categorical_columns x'),
        (["<5"] * 30 + [str(n) for n in range(20)], '"<5" is not a number'),
        ([f"{n}%" for n in range(20)] * 2, "numbers with units"),
        ([f"it broke after {n} days" for n in range(5)], "--text_column x"),
        ([f"P-{n}" for n in range(20)], "--id_column x"),
        (["a.png", "b.png"] * 2, "--image_column x"),
        (["2020-01-02", "2020-01-03T10:00:00Z"] * 2, "dates or times"),
        (["1/2/20", "03.04.2020"] * 2, "dates or times"),
        (["2 Jan 2020", "March 3, 2021"] * 2, "dates or times"),
        (["10:30", "9:15 PM"] * 2, "dates or times"),
        (pd.to_datetime(["2020-01-02"] * 2), "dates or times"),
        ([{"a": 1}], "lists or objects"),
    ],
)
def test_a_column_that_is_neither_numbers_nor_categories_is_refused(cells, words):
    with pytest.raises(UserError, match=f"old.csv.*column x.*{words}"):
        survey({"x": cells})


@pytest.mark.parametrize(
    "cells", [["10-14", "15-19"], ["+", "-"], ["May", "June"], ["some college but no degree", "no"]]
)
def test_ordinary_categories_are_not_refused(cells):
    assert survey({"x": cells * 5}) == [{"name": "x", "categories": sorted(cells)}]


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ({"1": [1]}, "lacks these columns of the labelled data: 0"),
        ({"0": [1], "1": [1]}, "has 2 features, but the labelled data has 1"),
        ({"0": [1, np.inf]}, 'column 0, data row 1 .*"inf"'),
        ({"0": ["1e39"]}, '"1e39" is beyond'),
        ({"0": ["12 mg"]}, '"12 mg" is not a number'),
    ],
)
def test_new_data_that_does_not_fit_is_refused(new, words):
    with pytest.raises(UserError, match=f"new.csv.*{words}"):
        encode({"0": [1.5]}, new)

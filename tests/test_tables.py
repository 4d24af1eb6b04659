"""Tables of text as people really save them."""

import gzip
import json

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from own_files import write_table

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.labels import find_encoder
from wilds_icon.data.readers.cells import find_column, texts_of
from wilds_icon.data.readers.tables import read_table
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import Sample, class_numbers, classes_of
from wilds_icon.errors import UserError
from wilds_icon.modalities import MODALITIES, list_samples

ROWS = [("NA", "None"), ("007", "007"), ('two\nlines; "quoted", café', "null"), ("null", "7")]
CLEAN = 'text,label\nNA,None\n007,007\n"two\nlines; ""quoted"", café",null\nnull,7\n'
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
JSON_LINES = "\n".join(map(json.dumps, RECORDS))
SAVED_AS = {
    "clean.csv": CLEAN.encode(),
    "excel.CSV": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "packed.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "blank_rows.csv": ("\n" + CLEAN.replace("None\n", "None\n\n,\n  \n") + ",\n\n").encode(),
    "titled.csv": f"sep=,\nReviews, 2020, all\n\n{CLEAN}".encode(),
    "headers.csv": CLEAN.replace("text,label", " Text ,LABEL").encode(),
    "semicolons.csv": lambda path: write_table(path, ROWS, delimiter=";"),
    "tabs.tsv": lambda path: write_table(path, ROWS, delimiter="\t"),
    "packed.tsv.gz": lambda path: pd.DataFrame(RECORDS).to_csv(path, sep="\t"),
    "indexed.csv": lambda path: pd.DataFrame(RECORDS)[["label", "text"]].to_csv(path),
    "lines.jsonl": JSON_LINES.encode(),
    "marked.jsonl": b"\xef\xbb\xbf" + JSON_LINES.replace("\n", "\r\n\r\n").encode(),
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode(), mtime=0),
    "lines.json": JSON_LINES.encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "array.jsonl": json.dumps(RECORDS).encode(),
    "array.json.gz": gzip.compress(json.dumps(RECORDS).encode(), mtime=0),
    "joined.csv": CLEAN.replace("null,7", "\ufeffText,label\nnull,7").encode(),
    "sheet.xlsx": lambda path: pd.DataFrame(RECORDS).to_excel(path, startrow=2, startcol=1),
    "index.parquet": lambda path: pd.DataFrame(RECORDS).set_index("text").to_parquet(path),
    "bytes.parquet": lambda path: pd.DataFrame(RECORDS).map(str.encode).to_parquet(path),
    "columns.parquet": lambda path: (
        pd.DataFrame(RECORDS).astype({"label": "category"}).to_parquet(path)
    ),
}


def read(path, labelled=True):
    found = list_samples(MODALITIES["text"], UserData(path, ReadOptions()), labelled=labelled)
    if labelled and not all(found.names):
        find_encoder(found.names, ReadOptions(), found.where)  # which refuses rows with no label
    return list(map(Sample, found.ids, found.contents, found.names))


def saved(path, content):
    content(path) if callable(content) else path.write_bytes(content)
    return path


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    expected = [(row, text, (label,)) for row, (text, label) in enumerate(ROWS)]
    assert read(saved(tmp_path / name, SAVED_AS[name])) == expected


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    texts=st.lists(st.text('ab,;\t"|\n=é ').map(lambda text: f"x{text}x"), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
)
def test_any_quoted_text_comes_back_as_it_was(tmp_path, texts, delimiter):
    path = write_table(tmp_path / "a.csv", [(text, "y") for text in texts], delimiter=delimiter)
    assert [sample.content for sample in read(path)] == texts


def test_a_tsv_with_no_quoting_keeps_its_quotes_and_its_rows(tmp_path):
    path = saved(
        tmp_path / "a.tsv", b'text\tlabel\n"Great" oven\ta\n"so it begins\tb\nends" here\tc\n'
    )
    assert [sample.content for sample in read(path)] == [
        '"Great" oven',
        '"so it begins',
        'ends" here',
    ]


@pytest.mark.parametrize("row", ["{}\t{}\n", "{1}\t{0}\n"])
def test_two_stray_quotes_in_a_tsv_swallow_no_rows(tmp_path, row):
    rows = [('"Sturdy, they said', "a"), ("fine", "b"), ('It measures 12"', "c")]
    lines = "".join(row.format(*cells) for cells in [("text", "label"), *rows])
    samples = read(saved(tmp_path / "a.tsv", lines.encode()))
    assert [(sample.content, *sample.names) for sample in samples] == rows


def test_a_nul_does_not_end_a_text(tmp_path):
    assert read(saved(tmp_path / "a.csv", b"text,label\na\0b,c\n")) == [(0, "a\0b", ("c",))]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "UTF8"])
def test_a_named_encoding_is_read(tmp_path, encoding):
    path = saved(tmp_path / "a.csv", "ID;label\n007;café\n".encode(encoding))
    table = read_table(path, ["id", "label"], encoding)
    assert texts_of(find_column(table, "id", path, "--id")) == ["007"]
    assert texts_of(table["label"]) == ["café"]
    with pytest.raises(UserError, match="--encoding klingon is unknown"):
        read_table(path, [], "klingon")


def test_new_data_needs_no_labels_and_may_have_some(tmp_path):
    only_text = saved(tmp_path / "a.csv", b'text\nfine; good\n"so, so"\n')
    assert read(only_text, labelled=False) == [(0, "fine; good", ()), (1, "so, so", ())]
    numbers = saved(tmp_path / "a.jsonl", b'{"text": "a", "label": 1}\n{"text": 2, "label": null}')
    assert read(numbers, labelled=False) == [(0, "a", ("1",)), (1, "2", ())]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_with_one_column_a_comma_is_text(tmp_path, name):
    path = saved(tmp_path / name, b"text\nfine, really\n")
    assert read(path, labelled=False) == [(0, "fine, really", ())]


def test_an_empty_record_of_new_data_keeps_its_number(tmp_path):
    path = saved(tmp_path / "a.jsonl", b'{"text": ""}\n{"text": "b", "label": 0.3}')
    assert read(path, labelled=False) == [(0, "", ()), (1, "b", ("0.3",))]


def test_labels_that_differ_in_case_or_outer_spaces_are_one_class(tmp_path):
    samples = read(write_table(tmp_path / "a.csv", enumerate(["Good.", " good", "good ", "BAD"])))
    assert classes_of([sample.names[0] for sample in samples], tmp_path) == ["BAD", "good"]
    assert class_numbers([sample.names for sample in samples], ["BAD", "good"]) == [1, 1, 1, 0]


def test_a_text_at_the_limit_is_read(tmp_path):
    (sample,) = read(write_table(tmp_path / "a.csv", [("x" * 1_000_000, "y")]))
    assert len(sample.content) == 1_000_000


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"review,stars\nfine,3\n", "no columns named text.*review, stars.*--text_column"),
        ("a.csv", b"text\nfine\n", "--label_column"),
        ("a.csv", b"Text,TEXT,label\na,b,c\n", "2 columns named text"),
        ("a.csv", b"text,label\nfine,a\npoor,\n", r"\(from 0\) have no label: 1"),
        ("a.csv", b"text,label\nfine, really,a\n", "must stand in quotes"),
        ("a.csv", b'text,label\n"never closed,a\npoor,b\n', "must stand in quotes"),
        ("a.csv", "text,label\ncafé,a\n".encode("cp1252"), "not UTF-8.*--encoding"),
        ("a.csv", "text,label\ncafé,a\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"text,label\n", "no rows"),
        ("a.csv", b"", "Cannot read"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:30], "Cannot read"),
        ("a.jsonl", b'{"text": ', "Cannot read"),
        ("a.json", b'{"text": {"0": "a"}, "label": {"0": "b"}}', 'orient="records"'),
        ("a.jsonl", b'["fine", "a"]', "no columns named text"),
        ("a.parquet", b"text,label\n", "Cannot read"),
        ("a.xlsx", b"PK", "Cannot read"),
        ("a.xls", b"PK", "Save it as CSV"),
        ("a.csv", lambda path: write_table(path, [("x" * 1_000_001, "y")]), "1,000,000 characters"),
    ],
)
def test_a_table_that_cannot_be_read_is_named_with_the_cause(tmp_path, name, content, words):
    with pytest.raises(UserError, match=words) as error:
        read(saved(tmp_path / name, content))
    assert name in str(error.value)

"""Tables of features and of images' paths, as people really save them."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.columns import encode_columns, survey_columns
from wilds_icon.data.readers import limits
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.errors import UserError
from wilds_icon.modalities import find_modality, list_samples

FRAME = pd.DataFrame(
    {
        "weight, kg": [70.5, np.nan, -1234.25],
        "kind": ["image", "text", "NA"],
        "smokes": [True, False, True],
        "age": [31, 45, 27],
        "label": ["a", "b", "a"],
    }
)
ENCODED = [[70.5, 1, 1, 31], [np.nan, 2, 0, 45], [-1234.25, 0, 1, 27]]
X = np.arange(6, dtype=np.float32).reshape(3, 2) / 4


def with_cover_sheet(frame, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame().to_excel(book, sheet_name="empty")
        pd.DataFrame({"Notes": ["Exported today"]}).to_excel(book, sheet_name="about", index=False)
        frame.to_excel(book, sheet_name="data", index=False, startrow=2)
        book.sheets["data"]["A1"] = "Patients"


def below(title, **how):
    return lambda frame, path: path.write_text(title + frame.to_csv(index=False, **how))


SAVERS = {
    "plain.csv": below(""),
    "indexed.csv": lambda frame, path: frame.to_csv(path, na_rep="NA"),
    "twice_indexed.csv": lambda frame, path: frame.reset_index(names="Unnamed: 0").to_csv(path),
    "german.csv": below("", sep=";", decimal=","),
    "titled.csv": below("Patients, 2020\n\n", sep=";", decimal=","),
    "padded_title.csv": below("Patients,,,\nExported,today,by me,\n"),
    "wide_title.csv": below("Patients, all, of, ours\n\n"),
    "tabs.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t", na_rep="?"),
    "joined.csv": lambda frame, path: path.write_text(frame[:1].to_csv() + frame[1:].to_csv()),
    "cover.xlsx": with_cover_sheet,
    "array.json": lambda frame, path: frame.to_json(path, orient="records"),
    "typed.parquet": lambda frame, path: frame.set_axis([7, 3, 5]).to_parquet(path),
}


def listing(table, labelled=True, **flags):
    data = UserData(table, ReadOptions(**flags), "the DataFrame")
    return list_samples(find_modality(data), data, labelled=labelled)


def encoded(features):
    return encode_columns(
        features, survey_columns(features, ReadOptions(), "a"), ReadOptions(), "a"
    )


def written(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("name", SAVERS)
def test_every_way_of_saving_gives_the_same_features(tmp_path, name, labelled):
    SAVERS[name](FRAME if labelled else FRAME.drop(columns="label"), tmp_path / name)
    ids, features, names, groups, _ = listing(tmp_path / name, labelled)
    assert (ids, groups) == ([0, 1, 2], None)
    assert names == ([("a",), ("b",), ("a",)] if labelled else [()] * 3)
    assert list(features) == list(FRAME)[:-1]
    np.testing.assert_array_equal(encoded(features), ENCODED)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 50), st.integers(1, 5)),
    marks=st.sampled_from([",.", ";,", ";.", "\t,", "|.", ",,"]),
    prefix=st.sampled_from(["", "f"]),
)
def test_any_numbers_come_back_as_they_were(tmp_path, seed, shape, marks, prefix):
    numbers = np.random.default_rng(seed).normal(size=shape) * 10.0 ** (seed % 20 - 10)
    frame = pd.DataFrame(numbers).add_prefix(prefix)
    frame.to_csv(tmp_path / "a.csv", sep=marks[0], decimal=marks[1], index=bool(seed % 2))
    features = listing(tmp_path / "a.csv", labelled=False).contents
    np.testing.assert_array_equal(encoded(features).astype(np.float32), numbers.astype(np.float32))


def test_a_row_like_a_numbered_header_is_data(tmp_path):
    features = listing(written(tmp_path / "a.csv", "0,1\n0,1\n1,1\n"), labelled=False).contents
    assert encoded(features).tolist() == [[0, 1], [1, 1]]


@pytest.mark.parametrize(
    ("columns", "flags", "kind"),
    [
        ({"text": ["see a.png", "fine"]}, {}, "text"),
        ({"Text": ["a.png", "b.JPG"], "age": [1, 2]}, {}, "image"),
        ({"id": [1, 2], "file": ["a.png", "b.tif"], "label": [0, 1]}, {}, "image"),
        ({"file": ["a.png", "b.tif"], "age": [1, 2]}, {}, "table"),
        ({"age": [1, 2]}, {"text_column": "review"}, "text"),
        ({"age": [1, 2]}, {"image_column": "file"}, "image"),
        ({"text": ["a", "b"], "age": [1, 2]}, {"feature_columns": ("age",)}, "table"),
    ],
)
def test_the_kind_follows_the_flags_and_then_the_cells(tmp_path, columns, flags, kind):
    frame = pd.DataFrame(columns)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json", orient="records")
    for table in (frame, *tmp_path.iterdir()):
        assert find_modality(UserData(table, ReadOptions(**flags))).name == kind


def test_images_lie_relative_to_their_table(tmp_path):
    path = written(tmp_path / "a.csv", "file,label,patient\nscans\\a.png,x,7\n/b.png,,8\n")
    assert listing(path, group_column="Patient")[:4] == (
        ["scans\\a.png", "/b.png"],
        [tmp_path / "scans" / "a.png", Path("/b.png")],
        [("x",), ()],
        ["7", "8"],
    )


def test_a_column_named_id_names_rows_of_features_and_of_texts():
    frame = pd.DataFrame({"ID": ["007", "b"], "age": [1, 2], "label": [0, 1]})
    assert listing(frame).ids == ["007", "b"]
    assert list(listing(frame).contents) == ["age"]
    assert listing(frame.assign(text="fine")).ids == ["007", "b"]
    assert listing(frame.assign(text="fine"), find_ids=False).ids == [0, 1]
    assert listing(frame.assign(text="fine"), id_column="id").ids == ["007", "b"]


def test_each_domain_needs_only_its_own_columns():
    assert listing(FRAME, id_column="name").ids == [0, 1, 2]
    assert listing(FRAME, labelled=False, group_column="site").groups is None
    with pytest.raises(UserError, match=r"no columns named name.*--id_column"):
        listing(FRAME, labelled=False, id_column="name")
    with pytest.raises(UserError, match=r"no columns named site.*--group_column"):
        listing(FRAME, group_column="site")


def test_a_frame_keeps_its_empty_rows_and_is_not_changed():
    frame = pd.DataFrame({0: [1, None], "label": [1, None]}, index=pd.Index([5, 3], name="row"))
    before = frame.copy()
    ids, features, names, _, _ = listing(frame)
    assert (ids, names) == ([0, 1], [("1",), ()])
    pd.testing.assert_frame_equal(features, pd.DataFrame({"0": [1, None]}))
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("name", ["array.json", "typed.parquet"])
def test_lists_become_columns_of_features_and_joined_labels(tmp_path, name):
    vectors, labels = [[0.5, 1.0], None, [2.0, 3.0]], [["a", "b"], [], ["c"]]
    SAVERS[name](pd.DataFrame({"v": vectors, "age": [1, 2, 3], "label": labels}), tmp_path / name)
    _, features, names, _, _ = listing(tmp_path / name)
    assert (list(features), names) == (["v_0", "v_1", "age"], [("a;b",), (), ("c",)])
    np.testing.assert_array_equal(encoded(features), [[0.5, 1, 1], [np.nan, np.nan, 2], [2, 3, 3]])
    with pytest.raises(UserError, match=r"column v .*one length.*row 1"):
        listing(pd.DataFrame({"v": [[1, 2], [3]]}), labelled=False)


def test_several_label_columns_give_a_cell_each(tmp_path):
    path = written(tmp_path / "a.csv", "a,x,b\n1,5,\n0,6,1\n")
    _, features, names, _, _ = listing(path, task="multilabel", label_columns=("b", "a"))
    assert (list(features), names) == (["x"], [("", "1"), ("1", "0")])


def test_an_npz_has_labels_ids_and_groups(tmp_path):
    several = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]])
    np.savez(tmp_path / "a.npz", any_name=X, y=several, ids=["p", "q", "r"], groups=[4, 4, 5])
    ids, features, names, groups, _ = listing(tmp_path / "a.npz")
    assert (ids, names, groups) == (["p", "q", "r"], [("0;2",), (), ("1",)], ["4", "4", "5"])
    pd.testing.assert_frame_equal(features, pd.DataFrame(X, columns=["0", "1"]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("y.txt", "1\n0\n1\n\n"),
        ("y.csv", "target\n1\n0\n1\n"),
        ("y.csv", '"label"\n"1"\n"0"\n"1"\n'),
        ("y.csv", ",0\n0,1\n1,0\n2,1\n"),
        ("y.csv", "id;Label\na;1\nb;0\nc;1\n"),
        ("y.npy", np.array([[1.0], [0.0], [1.0]])),
    ],
)
def test_labels_may_lie_in_a_file_of_their_own(tmp_path, name, content):
    np.save(tmp_path / "x.npy", X)
    labels = tmp_path / name
    labels.write_text(content) if isinstance(content, str) else np.save(labels, content)
    assert listing(tmp_path / "x.npy", source_labels=str(labels)).names == [("1",), ("0",), ("1",)]
    assert listing(tmp_path / "x.npy", False, source_labels=str(labels)).names == [()] * 3


@pytest.mark.parametrize("content", ["1\n0\n", "1\n0\n1\n0\n", "y\n1\n0\n", "a\nb\na\nb\n"])
def test_another_count_of_labels_is_refused(tmp_path, content):
    with pytest.raises(UserError, match=r"y.txt has \d labels, but the DataFrame has 3 rows"):
        listing(FRAME, source_labels=str(written(tmp_path / "y.txt", content)))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.npy", X, r"--source_labels.*\.npz"),
        ("a.npy", np.zeros((2, 8, 8)), "3 dimensions"),
        ("a.npy", X.astype(object), "never unpickled"),
        ("a.npz", {"X": np.zeros((2, 8, 8)), "y": [0, 1]}, "X in .* 3 dimensions"),
        ("a.npz", {"a": X, "b": X}, "Name the features X"),
        ("a.npz", {"X": X, "y": [0, 1]}, "3 rows, but y"),
        ("a.npz", {"X": X, "y": X}, "only 0 and 1"),
        ("a.npz", "not a zip", "Cannot read"),
        ("a.csv", "1.5,?,3\n4,5,6\n", "no header"),
        ("a.csv", "1,5;2,5\n3,5;4,5\n", "no header"),
        ("a.txt", "1e0 2e0\n3e0 4e0\n", "no header"),
        ("a.csv", "x,x,label\n1,2,a\n", "several columns named x"),
        ("a.csv", "site,x,label\na,1,0\nb,2,1\nTotal,3,\n", "row of totals"),
        ("a.csv", "file,label\na.png,x\n,y\n", "no path in the column file: 1"),
    ],
)
def test_a_table_that_would_be_misread_is_refused_by_name(tmp_path, name, content, words):
    path = tmp_path / name
    if isinstance(content, dict):
        np.savez(path, **content)
    else:
        path.write_text(content) if isinstance(content, str) else np.save(path, content)
    with pytest.raises(UserError, match=words) as error:
        listing(path)
    assert name in str(error.value)


def test_the_label_cannot_be_a_feature():
    assert list(listing(FRAME, feature_columns=("AGE", "kind")).contents) == ["age", "kind"]
    with pytest.raises(UserError, match="label is the label"):
        listing(FRAME, feature_columns=("age", "label"))


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("x,y\n1,2\nx,y\n3,4\n", "repeats its header"),
        ("x,y\n1,2\n3\n", "fewer cells than its header, first on line 3"),
        ("x,y\n-,-\n1,2\n3,4\n", "If it holds units"),
        ("x,,y\n1,2,3\n", "column 2"),
    ],
)
def test_a_doubtful_row_or_column_is_noted(tmp_path, caplog, text, note):
    caplog.set_level(logging.INFO, "wilds_icon")
    listing(written(tmp_path / "a.csv", text), labelled=False)
    assert note in caplog.text


@pytest.mark.parametrize(("limit", "size"), [("ROWS", 30), ("COLUMNS", 4), ("CELLS", 120)])
@pytest.mark.parametrize("name", ["plain.csv", "array.json", "typed.parquet", "a.npy"])
def test_a_table_past_a_limit_is_refused_before_it_is_loaded(
    tmp_path, monkeypatch, name, limit, size
):
    frame, path = pd.DataFrame(np.ones((30, 4))).add_prefix("f"), tmp_path / name
    savers = SAVERS | {"typed.parquet": pd.DataFrame.to_parquet}
    np.save(path, frame) if name == "a.npy" else savers[name](frame, path)
    monkeypatch.setattr(limits, f"MAX_{limit}", size)
    assert listing(path, labelled=False).contents.shape == (30, 4)
    monkeypatch.setattr(limits, f"MAX_{limit}", size - 1)
    for loader in ("read_csv", "read_json", "read_parquet"):
        monkeypatch.delattr(pd, loader)
    monkeypatch.delattr(np.lib.format, "read_array")
    with pytest.raises(UserError, match=f"{name} has more than {size - 1} {limit.lower()}"):
        listing(path, labelled=False)

"""`monitor`: its alarms, and a history that stays right whatever it is given."""

import calendar
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from own_files import FROZEN, contents, measurements, read_csv, reviews, write_domain, write_table
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_guides import blocks
from test_own_model import fine_tuned

from wilds_icon import api
from wilds_icon.errors import UserError
from wilds_icon.judging.alarm import known_places
from wilds_icon.runs.lock import locked
from wilds_icon.saved_models import open_model

pytestmark = pytest.mark.usefixtures("no_pictures")
QUICK = {"n_epochs": 2, "steps_per_epoch": 60, "stack": False}


def batch(seed, count=150, drift=0.0, *, labels=False):
    table = measurements(count, drift, seed, noise=0.35).rename(columns={"a": "<b>"})
    table["spare"] = np.random.default_rng(seed).normal(size=count).round(3)
    return table if labels else table.drop(columns="label")


def save(name, table):
    Path(name).parent.mkdir(exist_ok=True)
    table.to_csv(name, index=False)
    return Path(name)


def dated(months, count=40, *, labels=False):
    tables = [batch(10 + x, count, labels=labels).assign(day=f"2024-{x:02d}-15") for x in months]
    return pd.concat(tables, ignore_index=True)


def history(*keys):
    rows = read_csv("out/history.csv")
    return [row[keys[0]] if len(keys) == 1 else tuple(row[key] for key in keys) for row in rows]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`first` knows one place, and `adapted` a drifted one too."""
    folder = tmp_path_factory.mktemp("monitored")
    for name, drift in (("first", 0), ("adapted", 5)):
        api.adapt(batch(0, 600, labels=True), batch(1, 300, drift), folder / name, **QUICK)
    return folder


@pytest.fixture
def monitor(cli, runs):
    return lambda *words, run="first": cli("monitor", runs / run, *words, "--out out")


def test_only_a_drift_that_costs_accuracy_raises_an_alarm(monitor):
    usual, labelled = batch(2, labels=True), batch(3, 400, labels=True)
    tables = {
        "usual": usual,
        "harmless": usual.assign(spare=usual.spare + 1.5),
        "shares": labelled[(labelled.label == "ash") | (labelled.index < 60)],
        "drifted": batch(4, drift=5, labels=True),
        "unit": usual.assign(b=usual.b * 2.54),
        "emptied": usual.assign(b=np.nan, c=np.nan),
    }
    monitor([save(f"{x}.csv", y.drop(columns="label")) for x, y in tables.items()]).ok()
    before = pd.read_csv("out/history.csv")
    assert before.alarm.tolist() == ["no", "no", "no", "yes", "yes", "yes"]
    assert before.drifted_columns.fillna("")[[0, 1, 4]].tolist() == ["", "spare", "b"]
    assert before.share_ash[2] > 0.7
    assert "adapt again" in before.advice[3]
    assert before.advice[4].startswith("Mend the column b (median 2")
    assert "(100% empty)" in before.advice[5]

    monitor([save(f"{x}.csv", y) for x, y in tables.items()]).ok()
    after = pd.read_csv("out/history.csv")
    assert after.alarm.equals(before.alarm)
    assert after.estimate.equals(before.estimate)
    assert after.accuracy[:3].min() > 0.95 > 0.85 > after.accuracy[3:].max()
    assert after.accuracy.between(after.low, after.high)[:3].all()
    assert (after.high[3:] < after.expected[3:]).all()


def test_an_adapted_model_knows_both_places_and_their_mix(monitor):
    mixed = pd.concat([batch(5), batch(6, drift=5)])
    tables = batch(2), batch(3, drift=5, labels=True), mixed, batch(4, drift=-5)
    monitor([save(f"{n}.csv", x) for n, x in enumerate(tables)], run="adapted").ok()
    assert history("alarm") == ["no", "no", "no", "yes"]
    assert float(history("accuracy")[1]) > 0.95
    assert max(map(float, history("drift")[:3])) < 0.2


@pytest.mark.slow
def test_a_runs_measured_score_goes_before_its_estimate(cli):
    new = batch(1, 200, drift=5, labels=True)
    new.loc[:39, "label"] = new.label.shift(-1)
    api.adapt(batch(0, 300, labels=True), new, "run", **QUICK)
    assert api.monitor("run", new, "out")[0]["expected"] == pytest.approx(0.8)
    assert api.monitor("run/model.safetensors", new, "other")[0]["expected"] > 0.9


def test_a_run_that_gives_its_model_back_does_not_change_what_is_expected(cli, runs):
    other = batch(2, drift=5, labels=True)
    other["label"] = np.roll(other.label, 1)
    assert api.adapt(None, other, "next", model=runs / "adapted")["verdict"]["model"] != "adapted"
    models, usual = (runs / "adapted", "next"), batch(3, drift=5)
    before, after = (api.outputs(x, usual, check=True).check.expected for x in models)
    assert after == before


def test_a_place_where_adapting_collapsed_does_not_count_as_known(runs):
    model = open_model(runs / "adapted")
    place = model.description["summaries"]["target"]
    place["expected"]["error"] = None
    assert list(known_places(model)) == ["target", "source"]
    place["shares"] = [0.98, 0.01, 0.01]
    assert list(known_places(model)) == ["source"]


def test_a_few_labels_catch_a_change_of_meaning(monitor):
    table = batch(2, labels=True)
    labels = table.pop("label").replace({"ash": "elm", "elm": "ash"})
    monitor(save("may.csv", table), "--fail_on_alarm").ok()
    assert "nothing without labels can see" in Path("out/history.html").read_text()
    (file,) = Path("out/to_label").iterdir()
    asked = pd.read_csv(file)
    save(file, asked.assign(label=labels[asked.id].to_numpy())[::-1])
    filled = file.read_bytes()
    assert monitor(file, "--fail_on_alarm").status == 1
    assert history("batch", "rows", "labels", "alarm") == [("may.csv", "150", "50", "yes")]
    assert "What the labels mean" in history("advice")[0]
    monitor(save("may.csv", pd.concat([table, batch(3)[:9]]))).ok()
    assert history("rows", "labels") == [("159", "50")]
    assert file.read_bytes() == filled


@pytest.mark.filterwarnings("ignore:.*like no place")
def test_labels_that_show_no_loss_lift_an_alarm(monitor, runs):
    table = batch(4, drift=5)
    assert monitor(save("a.csv", table), "--fail_on_alarm").status == 1
    answers = [row.prediction for row in api.predict(runs / "first", table)]
    monitor(save("a.csv", table.assign(label=answers)), "--fail_on_alarm").ok()


def test_a_job_fails_for_a_new_alarm_or_the_last_and_not_for_an_old_one(monitor):
    bad, good = save("1.csv", batch(4, drift=5)), save("2.csv", batch(2))
    assert monitor(bad, good, "--fail_on_alarm").status == 1
    monitor(bad, good, "--fail_on_alarm").ok()
    assert monitor(bad, "--fail_on_alarm").status == 1
    monitor(bad, "absent.csv --fail_on_alarm").refused("absent.csv")


def test_a_batch_given_twice_changes_nothing_in_any_order_or_format(monitor):
    table = batch(2, labels=True)
    monitor(save("a.csv", table), save("b.csv", batch(3))).ok()
    before = contents("out")
    table.sample(frac=1, random_state=0).to_parquet("a.parquet")
    assert "Nothing has changed" in monitor("a.csv a.parquet b.csv b.csv").ok().out
    assert "same rows as a.csv" in monitor(save("c.csv", table.drop(columns="label"))).ok().err
    assert contents("out") == before


def test_late_labels_find_their_batches_in_any_form(monitor):
    first, second = (
        batch(x, labels=True).assign(id=lambda t, x=x: f"{x}-" + t.index.astype(str))
        for x in (2, 3)
    )
    monitor([save(f"{n}.csv", x.drop(columns="label")) for n, x in enumerate([first, second])]).ok()
    monitor(save("both.csv", pd.concat([first[:5], second[:7]]).drop(columns="id"))).ok()
    assert history("batch", "labels") == [("0.csv", "5"), ("1.csv", "7")]
    monitor(save("ids.csv", second[["id", "label"]][5:20])).ok()
    monitor(save("0.csv", first.assign(label=first.label.where(first.index >= 100)))).ok()
    assert history("rows", "labels") == [("150", "55"), ("150", "20")]
    assert min(map(float, history("accuracy"))) > 0.9
    monitor(save("again.csv", batch(4).assign(id=second.id))).ok()
    monitor("ids.csv").refused("Several rows", "3-5")


def test_files_of_one_name_stay_apart_and_an_overwritten_one_loses_nothing(monitor):
    monitor(save("week10/x.csv", batch(2)), save("week9/x.csv", batch(3))).ok()
    for seed in (4, 5):
        monitor(save("latest.csv", batch(seed))).ok()
    assert history("batch") == ["week9/x.csv", "week10/x.csv", "latest.csv", "latest.csv (2)"]


def test_a_table_that_has_grown_adds_its_new_periods(monitor):
    whole = dated([1, 2, 3, 4], labels=True)
    plain = whole.drop(columns="label")
    told = monitor(save("all.csv", plain[:85]), "--time_column day --every month").ok()
    assert "2024-03 (5)" in told.err
    monitor(save("all.csv", plain[:115]), "--time_column day").ok()
    monitor(save("late.csv", whole[75:90].drop(columns="day"))).ok()
    monitor(save("all.csv", plain[::-1])).ok()
    wanted = [("2024-01", "0"), ("2024-02", "5"), ("2024-03", "10"), ("2024-04", "0")]
    assert history("batch", "labels") == wanted
    assert set(history("rows")) == {"40"}
    monitor("all.csv --every week").refused("every month", "another --out")


def test_a_mended_table_replaces_its_periods_and_a_later_part_joins_them(monitor):
    table = dated([1, 2])
    monitor(save("all.csv", table.assign(b=table.b * 10)), "--time_column day").ok()
    assert history("alarm") == ["yes", "yes"]
    monitor(save("all.csv", table)).ok()
    monitor(save("all.csv", batch(7, 60).assign(day="2024-01-30"))).ok()
    assert history("batch", "alarm") == [
        ("2024-01", "no"),
        ("2024-01 (2)", "no"),
        ("2024-02", "no"),
    ]


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_mended_period_keeps_its_late_labels_by_id_or_says_that_they_are_lost(monitor, has_ids):
    table = dated([1], labels=True)
    table = table.assign(id=[f"row{n}" for n in range(40)]) if has_ids else table
    broken, flags = table.assign(b=table.b * 10), "--time_column day" + " --id_column id" * has_ids
    monitor(save("all.csv", broken.drop(columns="label")), flags).ok()
    monitor(save("late.csv", broken[:20]), flags).ok()
    assert history("labels") == ["20"]
    told = monitor(save("all.csv", table.drop(columns="label")[::-1]), flags).ok()
    assert history("labels", "accuracy") == [("20", "1.0") if has_ids else ("0", "")]
    assert ("2024-01 loses 20 labels" in told.err) != has_ids


def test_a_time_column_may_be_a_feature(cli):
    table = batch(0, 300, labels=True).assign(month=np.arange(300) // 100 + 1)
    api.adapt(table, table, "run", algorithm="ERM", **QUICK)
    rows = api.monitor("run", table, "out", time_column="month")
    assert [(x["batch"], x["rows"], x["alarm"]) for x in rows] == [(x, 100, "no") for x in "123"]


def test_bad_batches_get_a_message_and_the_good_ones_are_kept(monitor):
    Path("blank.csv").touch()
    bad = [
        save("empty.csv", batch(2)[:0]),
        save("tiny.csv", batch(2)[:4]),
        save("lacking.csv", batch(2).drop(columns="c")),
        Path("blank.csv"),
    ]
    words = "empty.csv has no rows", "tiny.csv has 4", "lacks these columns", "it is empty"
    monitor(bad).refused(*words)
    assert not Path("out").exists()
    monitor(save("a.csv", batch(3)), bad, save("z.csv", batch(4))).refused(*words)
    assert history("batch") == ["a.csv", "z.csv"]
    before = contents("out")
    monitor(bad).refused(*words)
    monitor("a.csv --time_column day").refused("no column day")
    monitor("a.csv --every day").refused("--time_column")
    assert contents("out") == before


def test_another_model_continues_a_history_and_leaves_the_past_alone(monitor, cli, runs):
    monitor(save("1.csv", batch(4, drift=5))).ok()
    monitor("1.csv", save("2.csv", batch(5, drift=5)), run="adapted").ok()
    cli("export", runs / "adapted", "--out model.safetensors").ok()
    cli("monitor model.safetensors --out out", save("3.csv", batch(6, drift=5))).ok()
    assert history("alarm") == ["yes", "no", "no"]
    assert [Path(name).name for name in history("model")] == ["first", "adapted", "adapted"]
    other = batch(0, labels=True).replace("oak", "yew")
    api.adapt(other, other, "other", algorithm="ERM", **QUICK)
    cli("monitor other 1.csv --out out").refused("classes", "another --out")


def test_a_folder_that_is_in_use_or_is_not_ours_is_left_alone(monitor):
    with locked(Path("out")):
        monitor(save("a.csv", batch(2))).refused("Another run is using")
    save("out/history.csv", batch(3))
    monitor("a.csv").refused("not from `monitor`")
    assert len(read_csv("out/history.csv")) == 150


def test_users_text_stays_text(monitor):
    table = batch(2)
    monitor(save("=1+1<i>.csv", table.assign(**{"<b>": table["<b>"] * 100}))).ok()
    assert history("batch", "drifted_columns") == [("'=1+1<i>.csv", "<b>")]
    page = Path("out/history.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "<i>" not in page


def test_a_model_without_a_summary_is_held_to_its_first_batch(cli, runs):
    file = runs / "first" / "model.safetensors"
    metadata = {key: x for key, x in safe_open(file, "pt").metadata().items() if key != "summaries"}
    save_file(load_file(file), "old.safetensors", metadata)
    api.monitor("old.safetensors", {"first": batch(2, 300, labels=True)}, "out")
    swapped = batch(5, labels=True).replace({"ash": "elm"})
    rows = api.monitor("old.safetensors", [batch(3), batch(4, drift=5), swapped], "out")
    assert [row["alarm"] for row in rows] == ["no", "no", "yes", "yes"]
    assert rows[0]["estimate"] is None
    assert rows[1]["expected"] == rows[0]["accuracy"]
    useless = api.monitor("old.safetensors", batch(4, drift=9, labels=True), "other")
    assert "no better than always answering" in useless[0]["advice"]
    assert "carries no summary" in Path("out/history.html").read_text()
    assert (
        "larm" not in cli("predict old.safetensors --out p.csv", save("a.csv", batch(3))).ok().out
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_tasks_without_classes_have_alarms_and_scores(cli, task):
    def table(seed, count=150):
        rows = batch(seed, count)
        if task == "regression":
            noise = np.random.default_rng(seed + 99).normal(0, 0.5, count)
            return rows.assign(label=rows.b - rows.c + noise)
        return rows.assign(wide=(rows.b > 11.5).astype(int), deep=(rows.c > 11.5).astype(int))

    flags = {"label_columns": ["wide", "deep"]} if task == "multilabel" else {}
    api.adapt(table(0, 600), table(1), "run", task=task, **flags, **QUICK)
    good, bad = table(2), table(3).assign(b=lambda x: x.b * 2.54)
    rows = api.monitor("run", [x.iloc[:, :6] for x in (good, bad)], "out")
    assert [row["alarm"] for row in rows] == ["no", "yes"]
    assert "Mend the column b" in rows[1]["advice"]
    first, second = api.monitor("run", [good, bad], "out")
    score = "rmse" if task == "regression" else "accuracy"
    assert first["low"] <= first[score] <= first["high"]
    assert not first["low"] <= second[score] <= first["high"]
    assert (first["alarm"], second["alarm"]) == ("no", "yes")


def test_predict_prints_the_same_check(cli, monitor, runs):
    monitor(save("a.csv", batch(4, drift=5))).ok()
    lines = cli("predict", runs / "first", "a.csv --out a_out.csv").ok().out.splitlines()
    assert len(lines) == 3
    assert lines[1].startswith(
        f"Alarm: the estimated accuracy is {float(*history('estimate')):.0%}"
    )
    adapted = "predict", runs / "adapted", "a.csv --overwrite --out a_out.csv"
    assert "No alarm" in cli(*adapted).ok().out
    assert "Alarm:" in cli(*adapted, "--domain source").ok().out
    tiny = cli("predict", runs / "first", save("b.csv", batch(2)[:3]), "--out b_out.csv")
    assert len(tiny.ok().out.splitlines()) == 1


@pytest.mark.slow
def test_a_foreign_classifier_is_monitored(cli, text_model):
    write_table("S.csv", reviews("book"))
    fine_tuned(text_model, ["positive", "negative"])
    cli("monitor mine --out out", write_table("a.csv", reviews("book", 80))).ok()
    unclear = [
        (text.replace("good", "oven").replace("bad", "oven"), x) for text, x in reviews("oven", 80)
    ]
    cli("monitor mine --out out", write_table("b.csv", unclear)).ok()
    assert history("labels", "alarm") == [("80", "no"), ("80", "yes")]
    assert history("expected") == ["", history("accuracy")[0]]


def test_from_python_a_fault_is_raised_after_the_rest_is_kept(cli, runs):
    with pytest.raises(UserError, match="June has 2"):
        api.monitor(runs / "first", {"June": batch(2)[:2], "July": batch(3)}, "out")
    assert history("batch") == ["July"]


@pytest.mark.slow
def test_images_show_the_samples_that_moved_most(cli):
    write_domain("S", 0, 30)
    cli("adapt --source S --target S --log_dir run --algorithm ERM", FROZEN).ok()
    write_domain("june", 0, 40)
    for path in write_domain("odd", 3, 2).glob("*/*"):
        shutil.copy(path, "june")
    cli("monitor run june --out out").ok()
    assert history("rows", "labels") == [("126", "120")]
    assert sum("/" not in name for name in history("moved_most")[0].split("; ")) >= 4
    assert Path("out/history.html").read_text().count("data:image/jpeg") == 6


@pytest.mark.slow
def test_texts_go_by_their_dates_and_stay_text(cli, tables):
    cli(tables, "--freeze_backbone --n_epochs 1").ok()
    rows = [
        (f"<u>{text}", label, f"{1 + n % 2}/25/2024")
        for n, (text, label) in enumerate(reviews("oven", 80))
    ]
    write_table("all.csv", rows, ("text", "label", "day"))
    cli("monitor run all.csv --time_column day --out out").ok()
    assert history("batch", "labels") == [("2024-01", "40"), ("2024-02", "40")]
    page = Path("out/history.html").read_text()
    assert "&lt;u&gt;" in page
    assert "<u>" not in page


@pytest.mark.slow
def test_a_kill_loses_nothing(monitor, runs):
    files = [save(f"{seed}.csv", batch(seed)) for seed in range(2, 20)]
    monitor(files).ok()
    whole = Path("out/history.csv").read_bytes()
    shutil.rmtree("out")
    monitor(files[0]).ok()
    command = [
        sys.executable,
        "-m",
        "wilds_icon",
        "monitor",
        runs / "first",
        *files,
        "--out",
        "out",
    ]
    with subprocess.Popen(command) as process:
        while process.poll() is None and len(os.listdir("out/batches")) < 5:  # noqa: PTH208
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert history("batch") == ["2.csv"]
    monitor(files).ok()
    assert Path("out/history.csv").read_bytes() == whole


@pytest.mark.slow
def test_the_guide_follows_a_model_through_a_year(cli, capsys):
    drifts = [5, 5, 5, 5, 5, 5.1, 5.2, 5.3, -5, -5, -5, -5]
    year = {
        name.lower(): batch(20 + number, drift=drift, labels=True)
        for number, (name, drift) in enumerate(zip(calendar.month_name[1:], drifts, strict=True))
    }
    plain = {name: table.drop(columns="label") for name, table in year.items()}
    for name, table in plain.items():
        save(f"{name}.csv", table)
    save("labelled.csv", batch(0, 600, labels=True))
    save("february_labelled.csv", year["february"])
    save("april_mended.csv", plain["april"])
    save("april.csv", plain["april"].assign(b=plain["april"].b * 2.54))
    save("year.csv", pd.concat(x.assign(day=f"5 {name} 2024") for name, x in plain.items()))
    for line in "".join(blocks("docs/monitor.md", "sh")).splitlines():
        words = shlex.split(line, comments=True)[1:]
        if "to_label" in words[2]:
            asked, truth = pd.read_csv(words[2]), year["december"].label.replace("ash", "elm")
            save(words[2], asked.assign(label=truth[asked.id].to_numpy()))
        cli(words, "--n_epochs 2 --steps_per_epoch 60" * (words[0] == "adapt")).ok()
        Path("labelled.csv").unlink(missing_ok=True)
    rows = pd.read_csv("history/history.csv", index_col="batch")
    assert rows.index[rows.alarm == "yes"].tolist() == [
        "april.csv",
        "september.csv",
        "december.csv",
    ]
    assert "Mend the column b" in rows.advice["april.csv"]
    assert "adapt again" in rows.advice["september.csv"]
    assert rows.labels["february.csv"] == 150
    assert len(read_csv("by_month/history.csv")) == 12
    places = api.monitor("second", [batch(2), year["march"], year["october"]], "places")
    assert [(row["alarm"], row["drift"] < 0.2) for row in places] == [("no", True)] * 3
    assert places[2]["accuracy"] > 0.95
    exec(*blocks("docs/monitor.md", "python"), {})
    assert capsys.readouterr().out.startswith("no ")

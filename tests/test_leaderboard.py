"""`sweep` and `submit`."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from conftest import launch_in_this_process, words_of
from small import DIGITS, QUICK, SMALL, summary, with_loops

from wilds_icon.cli.main import main
from wilds_icon.wilds import launchers
from wilds_icon.wilds.launchers import Job, on_gpus, on_slurm
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.submission import faults
from wilds_icon.wilds.train.folder import TrainFolder

SPLITS = ("val", "test", "id_val", "id_test")


def sweep_flags(dataset, root):
    no_teacher = "--icon_self_training_weight 0 --batch_size 16"
    return list(
        words_of(["sweep -d", dataset, "--root_dir", root, QUICK, no_teacher, SMALL[dataset]])
    )


@pytest.fixture(scope="module")
def finished(miniature, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    with pytest.MonkeyPatch.context() as patch:
        launch_in_this_process(patch)
        assert (
            main([*sweep_flags("iwildcam", miniature("iwildcam")), "--log_dir", str(folder)]) == 0
        )
    return folder


@pytest.fixture
def runs(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "runs")


def predictions(runs, seed=1, split="test"):
    return runs / f"seed_{seed}" / f"iwildcam_split:{split}_seed:{seed}_epoch:best_pred.csv"


def change_config(folder, **flags):
    content = summary(folder)
    content["config"] |= flags
    (folder / "summary.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("dataset", "count"), [("camelyon17", 10), ("civilcomments", 5), ("amazon", 3), ("digits", 3)]
)
def test_a_sweep_has_the_official_seeds(cli, dataset, count):
    configs = cli("sweep --log_dir runs --dry_run --lr 0.5 -d", dataset).json()
    assert [(it["seed"], it["lr"]) for it in configs.values()] == [(n, 0.5) for n in range(count)]
    assert not Path("runs").exists()


def test_poverty_has_five_folds_at_one_seed_and_a_teacher_for_each(cli):
    flags = "--dataset_kwargs no_nl=True --teacher_model_path erm/{replicate}"
    configs = cli("sweep --log_dir runs --dry_run -d poverty", flags).json()
    for fold, config in zip("ABCDE", configs.values(), strict=True):
        assert config["dataset_kwargs"] == {"fold": fold, "no_nl": True, "use_ood_val": True}
        assert (config["seed"], config["teacher_model_path"]) == (0, f"erm/fold_{fold}")


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("-d fmow --seed 1", "every seed"),
        ("-d poverty --dataset_kwargs fold=B", "every fold"),
        ("-d fmow --gpus 0 --device 1", "--device"),
        ("-d fmow --icon_topkk 3", "--icon_topk"),
        ("-d fmow --gpus 0 99", "does not exist"),
        ("-d fmow --lr -1", "--lr"),
        ("-d fmo", "Did you mean fmow?"),
    ],
)
def test_a_mistake_stops_a_sweep_before_any_run(cli, flags, word):
    cli("sweep --log_dir runs", flags).refused(word)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_sweep_skips_what_has_finished_and_goes_on_after_a_failure(cli, runs, miniature):
    flags = sweep_flags("iwildcam", miniature("iwildcam")), "--log_dir runs"
    kept = (runs / "seed_1" / "summary.json").stat().st_mtime_ns
    for name in ("seed_0", "seed_2"):
        shutil.rmtree(runs / name)
    (runs / "seed_0").write_text("in the way")
    Path("wilds.py").write_text("raise ImportError")  # as in the root of a fork
    outcome = cli(*flags)
    lines = outcome.out.splitlines()
    assert outcome.status == 1
    assert lines[0].startswith("seed_0  FAILED")
    assert "is a file" in lines[0]
    outcomes = [line.split("on val:")[0].strip() for line in lines[1:3]]
    assert outcomes == ["seed_1  skipped: finished earlier", "seed_2  finished"]
    assert (runs / "seed_1" / "summary.json").stat().st_mtime_ns == kept
    assert summary(runs / "seed_2")["seed"] == 2
    cli(*flags, "--lr 0.5").refused("seed_1", "--lr was")


def script_job(name, folder, code):
    return Job(name, (sys.executable, "-c", f"import os, sys, time; {code}"), folder / name)


def test_each_gpu_runs_one_job_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.chdir(tmp_path)
    code = "gpu = os.environ['CUDA_VISIBLE_DEVICES']; print(gpu); "
    code += "os.mkdir(gpu); time.sleep(0.3); os.rmdir(gpu)"
    jobs = [script_job(f"seed_{n}", tmp_path, code) for n in range(5)]
    assert on_gpus(jobs, [0, 2]) == {}
    assert {log.read_text().strip() for log in tmp_path.glob("*.log")} == {"4", "6"}


def test_submitit_runs_every_job_and_reports_the_one_that_failed(tmp_path):
    jobs = [
        script_job("good", tmp_path, "print(1)"),
        script_job("bad", tmp_path, "sys.exit('why')"),
    ]
    failures = on_slurm(jobs, tmp_path / "slurm", {"cluster": "local", "gpus_per_node": 0})
    assert list(failures) == ["bad"]
    assert failures["bad"].endswith("why")
    assert (tmp_path / "good.log").read_text() == "1\n"


# At first it gives itself and its parent Slurm's warning, and saves itself when told to stop.
WARNED = """
import signal, sys, os, time
print(*sys.argv[1:])
if "--resume" not in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved") or 143))
    time.sleep(0.2)
    for process in (os.getpid(), os.getppid()):
        os.kill(process, signal.SIGUSR2)
    time.sleep(20)
"""


def test_a_job_that_runs_out_of_time_saves_itself_and_is_requeued_to_resume(tmp_path):
    job = Job("run", (sys.executable, "-c", WARNED, "--overwrite"), tmp_path / "run")
    settings = {"cluster": "local", "gpus_per_node": 0, "timeout_min": 2}
    assert on_slurm([job], tmp_path / "slurm", settings) == {}
    lines = (tmp_path / "run.log").read_text().splitlines()
    assert lines == ["--overwrite", "saved", "--overwrite --overwrite=False --resume"]


def test_a_pre_empted_job_leaves_its_end_to_slurm(tmp_path, monkeypatch):
    pauses, sleep = [], launchers.time.sleep
    monkeypatch.setattr(launchers.time, "sleep", lambda time: pauses.append(time) or sleep(0.01))
    assert "status 143" in launchers.SlurmTask(script_job("a", tmp_path, "exit(143)"), None)()
    assert pauses[-1] == launchers.SECONDS_TO_LINGER


def test_a_requeued_job_overwrites_the_earlier_run_but_never_its_own(cli, tmp_path, monkeypatch):
    job = Job("run", ("train -d digits --algorithm ERM --dry_run", "--overwrite"), tmp_path)
    (tmp_path / "config.json").touch()
    os.utime(tmp_path / "config.json", (0, 0))
    task = launchers.SlurmTask(job, job.begun_at())
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert cli(*task.command()).json()["overwrite"]
    (tmp_path / "config.json").touch()
    assert cli(*task.command()).json()["resume"]


def test_the_array_asks_to_be_requeued_as_often_as_the_user_says(tmp_path, monkeypatch):
    from submitit import SlurmExecutor

    def submit(self, *_):
        seen.extend([self._make_submission_file_text("command", "id"), self.max_num_timeout])
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(SlurmExecutor, "affinity", classmethod(lambda _: 2))
    monkeypatch.setattr(SlurmExecutor, "_internal_process_submissions", submit)
    with pytest.raises(KeyboardInterrupt):
        on_slurm([script_job("a", tmp_path, "")], tmp_path, {"slurm_max_num_timeout": 9})
    assert "#SBATCH --requeue\n" in seen[0]
    assert seen[1] == 9


@pytest.mark.skipif(shutil.which("srun") is not None, reason="this machine has Slurm")
def test_slurm_on_a_machine_without_it_is_explained(cli):
    cli("sweep -d digits --log_dir runs --slurm timeout_min=5").refused("Cannot submit to Slurm")


def test_a_submission_has_only_the_best_predictions_and_the_runs_own_figures(cli, runs):
    printed = cli("submit runs --out entry").ok().out
    names = {predictions(runs, seed, split).name for seed in range(3) for split in SPLITS}
    assert {path.name for path in Path("entry/iwildcam").iterdir()} == names
    with tarfile.open("entry.tar.gz") as archive:
        assert set(archive.getnames()) == {f"iwildcam/{name}" for name in names}
        packed = archive.extractfile(f"iwildcam/{predictions(runs).name}").read()
    assert packed == predictions(runs).read_bytes()
    scores = [
        100 * summary(runs / f"seed_{n}")["metrics"]["test"]["F1-macro_all"] for n in range(3)
    ]
    (line,) = (line for line in printed.splitlines() if "authors'" in line)
    assert line.split()[:4] == [
        "test",
        "F1-macro_all",
        f"{np.mean(scores):.2f}",
        f"({np.std(scores, ddof=1):.2f})",
    ]
    assert "ICON 34.5 (1.4)" in line
    cli("submit runs/seed_0 runs/seed_1 runs/seed_2 --out entry").ok()


def one_row_short(runs):
    predictions(runs).write_text("".join(predictions(runs).read_text().splitlines(True)[1:]))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (one_row_short, ["split:test_seed:1", "35 rows", "36"]),
        (lambda runs: predictions(runs, 2, "id_val").unlink(), ["split:id_val_seed:2", "missing"]),
        (lambda runs: predictions(runs).write_text(""), ["holds no predictions"]),
        (lambda runs: predictions(runs).write_text("cat\n" * 36), ["holds no predictions"]),
        (lambda runs: predictions(runs).write_text("1,2\n" * 36), ["in each row"]),
        (lambda runs: (runs / "seed_2/summary.json").unlink(), ["no finished run for seed:2"]),
        (lambda runs: (runs / "seed_2/summary.json").write_text("{"), ["damaged"]),
        (lambda runs: change_config(runs / "seed_1", lr=0.5), ["other settings", "--lr", "0.5"]),
        (lambda runs: shutil.copytree(runs / "seed_0", runs / "again"), ["seed:0 more than once"]),
        (
            lambda runs: [change_config(run, frac=0.5) for run in runs.glob("seed_?")],
            ["--frac 0.5"],
        ),
        (
            lambda runs: [change_config(run, root_dir="gone") for run in runs.glob("seed_?")],
            ["--root_dir"],
        ),
        (lambda runs: shutil.rmtree(runs), ["no finished run in runs"]),
    ],
)
def test_a_partial_or_mixed_sweep_is_refused(cli, runs, damage, words):
    damage(runs)
    cli("submit runs --out entry").refused(*words)
    assert not list(Path().glob("entry*"))


def make_older_than_the_quick_umap(folder):
    content = summary(folder)
    del content["config"]["icon_umap_components"]
    (folder / "summary.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("umap_dim", "components", "is_mixed"), [(50, 128, True), (50, 0, False), (0, 128, False)]
)
def test_replicates_must_share_their_kind_of_umap(cli, runs, umap_dim, components, is_mixed):
    for run in runs.glob("seed_?"):
        change_config(run, icon_umap_dim=umap_dim, icon_umap_components=components)
    make_older_than_the_quick_umap(runs / "seed_0")
    outcome = cli("submit runs --out entry")
    if is_mixed:
        outcome.refused("--icon_umap_components was 0, not 128")
    else:
        outcome.ok()


def test_the_folds_of_poverty_must_share_their_seed():
    def run(fold, seed):
        flags = {"dataset": "poverty", "algorithm": "ICON", "dataset_kwargs": {"fold": fold}}
        return TrainFolder(resolve(flags | {"seed": seed}))

    assert faults("poverty", [run(fold, 0) for fold in "ABCDE"]) == []
    (fault,) = faults("poverty", [run(fold, 5 * (fold == "B")) for fold in "ABCDE"])
    assert "--seed was 0, not 5" in fault


def test_a_replicate_that_stopped_within_its_first_epoch_starts_again(cli, loop):
    flags = "train --algorithm ICON --n_epochs 1 --resume", DIGITS, loop
    cli(*flags).ok()
    expected = summary()["metrics"]
    for name in ("summary.json", "digits_seed:0_epoch:last_model.pth"):
        Path("logs", name).unlink()
    cli(*flags, "--lr 0.5").refused("--lr was")
    cli(*flags).ok()
    assert summary()["metrics"] == expected


def test_files_that_a_fork_spells_without_colons_get_the_leaderboards_names(cli, runs):
    for path in runs.glob("*/*_pred.csv"):
        path.rename(path.with_name(path.name.replace(":", "_")))
    cli("submit runs --out entry").ok()
    assert Path("entry/iwildcam", predictions(runs).name).exists()


def test_an_earlier_submission_is_replaced_only_when_asked(cli, runs):
    Path("entry").mkdir()
    Path("entry.tar.gz").write_text("a backup")
    cli("submit runs --out entry").refused("entry.tar.gz exists")
    Path("entry.tar.gz").unlink()
    cli("submit runs --out entry").ok()
    predictions(runs).write_text("11\n" * 35 + "3\n")
    cli("submit runs --out entry").refused("--overwrite")
    cli("submit runs --out entry --overwrite").ok()
    Path("entry/iwildcam/iwildcam_split:test_seed:10_epoch:last_pred.csv").touch()
    cli("submit runs --out entry --overwrite").refused("mislead the scorer")


SCORER = """
import runpy, sys
from wilds_icon.wilds.repairs import repair_wilds_package
repair_wilds_package()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.upstream
@pytest.mark.slow
@pytest.mark.usefixtures("small_models", "launched")
@with_loops(["iwildcam", "poverty", "globalwheat"], also_in_wilds=["iwildcam"])
def test_wilds_own_scorer_agrees(cli, loop, wilds_dir, miniature, dataset):
    root = miniature(dataset)
    cli(sweep_flags(dataset, root), loop, "--log_dir runs").ok()
    printed = [line.split()[:4] for line in cli("submit runs --out entry").ok().out.splitlines()]
    scorer = [sys.executable, "-B", "-c", SCORER, wilds_dir / "examples" / "evaluate.py"]
    subprocess.run(
        [*scorer, f"entry/{dataset}", ".", "--dataset", dataset, "--root_dir", root], check=True
    )
    theirs = json.loads(Path(f"{dataset}_results.json").read_text())
    assert theirs.keys() == set(SPLITS)
    ours = [summary(path.parent)["metrics"] for path in Path("runs").glob("*/summary.json")]
    scale = 1 if dataset == "poverty" else 100
    table = [row for row in printed if row and row[0] in SPLITS]
    assert {row[0] for row in table} == set(SPLITS)
    for split, metric, mean, deviation in table:
        expected = theirs[split][metric]
        assert np.mean([run[split][metric] for run in ours]) == pytest.approx(expected, abs=1e-4)
        assert float(mean) / scale == pytest.approx(expected, abs=1e-4)
        assert float(deviation[1:-1]) / scale == pytest.approx(
            theirs[split][f"{metric}_std"], abs=1e-4
        )


def test_submit_names_the_marks_to_declare(cli, runs):
    out = cli("submit", runs, "--out submission").ok().out
    assert "a non-standard model: yes: small_cnn, where WILDS has resnet50" in out
    assert "unlabelled data from the test domain: no" in out

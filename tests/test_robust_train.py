"""`train --recipe robust`: the baseline, the alignment and the verdict, in both loops."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from small import ICON, QUICK, SMALL, checkpoint, interrupt, summary, with_loops

from wilds_icon.data.batches import Split, TrainingData
from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.data.sampling import CyclingSampler
from wilds_icon.judging import verdict
from wilds_icon.method.alignment import Aligner
from wilds_icon.method.heads import Heads
from wilds_icon.models.network import Network
from wilds_icon.tasks.classification import Classification
from wilds_icon.training.learner import Learner
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

ROBUST = f"{ICON} --recipe robust --teacher_n_epochs 2"


def test_it_starts_from_a_baseline_aligns_and_is_judged(cli, cli_once, loop, monkeypatch):
    printed = cli_once(ROBUST, loop).out
    assert pd.read_csv("logs/terms.csv")["neighbours_mutual"].between(0.01, 0.99).all()
    found = summary()["verdict"]
    assert found["reason"] in printed
    assert found["checks"]["source_only"] != found["checks"]["adapted"]
    assert summary("logs/teacher")["algorithm"] == "ERM"

    # The checkpoint's plain classifier has the alignment folded in, and repeats the predictions.
    saved = checkpoint(epoch="best")
    scale, heads = saved["icon"]["aligner"]["scale"][0], saved["icon"]["heads"]
    assert (scale - 1).abs().max() > 0.1
    torch.testing.assert_close(
        saved["algorithm"]["model.fc.weight"], heads["classifier.weight"] * scale
    )
    path = Path("logs/digits_split:test_seed:0_epoch:best_pred.csv")
    during = path.read_text()
    path.unlink()
    cli(ROBUST, loop, "--eval_only").ok()
    assert path.read_text() == during

    monkeypatch.setattr(verdict, "weigh", lambda *_, **__: ("hurt", "It seems to have hurt."))
    again = cli(ROBUST, loop, "--log_dir again --teacher_model_path logs/teacher").ok()
    assert "labelled data alone is logs/teacher" in again.out
    assert not Path("again/teacher").exists()
    assert summary("again")["verdict"]["checks"] == found["checks"]


@pytest.mark.slow
@pytest.mark.usefixtures("small_models")
@with_loops(["iwildcam", "fmow", "civilcomments", "amazon"], also_in_wilds=["fmow", "amazon"])
def test_every_data_set_with_classes_is_aligned_and_judged(cli, loop, miniature, dataset):
    flags = "-d", dataset, "--root_dir", miniature(dataset), QUICK, SMALL[dataset]
    done = cli("train --algorithm ICON --recipe robust --evaluate_all_splits False", loop, *flags)
    printed, found = done.ok().out, summary()["verdict"]
    assert f"It changed {found['changed']:.1%}" in printed
    for model in ("source_only", "adapted"):  # a run that cannot be judged has no checks
        assert found["checks"][model]["references"] > 0
    assert (checkpoint()["icon"]["aligner"]["scale"] != 1).any()


@pytest.mark.parametrize("counts", [(500, 500), (900, 100), (100, 900)])
def test_the_new_class_shares_do_not_move_the_classifiers_boundary(counts):
    """T differs from S where the classifier does not look, in a way that mimics other shares."""
    torch.manual_seed(0)

    def domain(counts, shift):
        labels = torch.arange(2).repeat_interleave(torch.tensor(counts))
        points = 0.2 * torch.randn(len(labels), 6) + (2 * labels - 1)[:, None]
        points[:, 1:] += shift
        return Split(FrozenInputs(points[None]), labels)

    classifier = torch.nn.Linear(6, 2, bias=False)
    classifier.weight.data = torch.eye(1, 6) * torch.tensor([[-1.0], [1.0]])
    network = Network(torch.nn.Identity(), Heads(classifier, 2))
    network.aligner = Aligner(6)
    config = resolve({"algorithm": "ICON", "dataset": "digits", "recipe": "robust"})
    plan = BuiltinLoop().learner(config, Datasets(config)).settings
    shift = TrainingData(
        Classification(2), domain((500, 500), 0), Split(domain(counts, 0.6).inputs)
    )
    draw = CyclingSampler(shift, plan.icon, 0, 1, 8)
    learner = Learner(shift, draw, network, plan, None)
    learner.position.done = 1
    learner.end_epoch()
    on_the_boundary = torch.tensor([[0.0, *[0.6] * 5]])
    assert network.aligner(on_the_boundary).abs().max() < 0.1


def test_an_untrained_classifier_is_not_asked_for_the_shares(cli, monkeypatch):
    asked, predicted = [], Learner._predicted_shares
    monkeypatch.setattr(
        Learner,
        "_predicted_shares",
        lambda self, x: asked.append(self.steps_done) or predicted(self, x),
    )
    cli(ROBUST, "--n_epochs 1 --verdict False --log_dir untrained").ok()
    cli(ROBUST, "--n_epochs 1").ok()
    assert asked == [8, 0, 8]


def test_the_students_alignment_does_not_change_the_teachers_labels(cli):
    flags = (
        ICON,
        "--icon_self_training noisy_student --icon_soft_labels --teacher_n_epochs 1 --n_epochs 1",
    )
    cli(*flags).ok()
    cli(*flags, "--align --log_dir aligned").ok()
    torch.testing.assert_close(
        *(checkpoint(run)["icon"]["pseudo_labels"] for run in ("logs", "aligned"))
    )


def test_an_aligned_run_resumes_to_the_same_end(cli, cli_once, loop):
    cli_once(ROBUST, loop)
    Path("logs").rename("whole")
    interrupt(cli, ROBUST, loop)
    cli(ROBUST, loop, "--resume").ok()
    torch.testing.assert_close(
        checkpoint()["algorithm"], checkpoint("whole")["algorithm"], rtol=0, atol=0
    )
    assert summary()["verdict"] == summary("whole")["verdict"]


def test_a_run_from_before_these_flags_resumes_without_them(cli):
    cli(ROBUST, "--align False --verdict False").ok()
    assert not Path("logs/teacher").exists()
    stored = json.loads(Path("logs/config.json").read_text())
    for name in ("align", "verdict", "freeze_backbone"):
        del stored["config"][name]
    del stored["given"]
    Path("logs/config.json").write_text(json.dumps(stored))
    cli(ROBUST, "--resume --align").refused("--align was False")
    cli(ROBUST, "--resume --freeze_backbone").refused("--freeze_backbone was False")
    assert "--align False --verdict False" in cli(ROBUST, "--resume").ok().err
    assert "verdict" not in summary()


def test_without_the_best_checkpoint_it_says_that_it_cannot_judge(cli):
    assert "Leave --save_best on" in cli(ROBUST, "--save_best False --n_epochs 1").ok().out


def test_only_icon_with_classes_is_aligned_or_judged(cli, miniature):
    cli(ICON, "--algorithm ERM --align").refused("--align needs ICON")
    flags = "-d poverty --verdict --root_dir", miniature("poverty"), QUICK, SMALL["poverty"]
    cli("train --algorithm ICON", *flags).refused("one class for each sample")

"""`--recipe modern`: head first, graded rates and LoRA, in every command and both loops."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from own_files import TINY, read_csv
from safetensors.torch import load_file
from small import QUICK, checkpoint, interrupt, summary, with_loops
from test_train_models import image_model  # noqa: F401
from torch import nn

from wilds_icon.method.heads import Heads
from wilds_icon.models import lora
from wilds_icon.models.network import Network
from wilds_icon.training.learner import Learner
from wilds_icon.training.optimizers import graded_groups
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.train.stages import teacher_flags

DATASETS = ("camelyon17", "iwildcam", "fmow", "civilcomments", "amazon")
SHORT = "--recipe modern --head_first_steps 20 --precision fp32"


@pytest.fixture
def train(cli, miniature, image_model, text_model):  # noqa: F811
    """Gives the words that train the recipe on a miniature, with a small backbone."""

    def words(dataset):
        model = ["--target_resolution 32 32 --model", image_model]
        if dataset in ("civilcomments", "amazon"):
            model = ["--max_token_length 16 --model", text_model]
        model.append(
            "--frac 0.05 --unlabeled_frac 0.001" if dataset == "camelyon17" else "--frac 0.4"
        )
        data = ["-d", dataset, "--root_dir", miniature(dataset)]
        return ["train --algorithm ICON", SHORT, QUICK, data, model]

    return words


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@pytest.mark.slow
@with_loops(DATASETS, also_in_wilds=["iwildcam", "amazon"])
def test_the_recipe_trains_a_teacher_and_a_student_on_each_miniature(cli, train, loop, dataset):
    cli(train(dataset), loop).ok()
    teacher, student = summary("logs/teacher"), summary()
    for name in ("recipe", "model", "lr", "layer_decay", "augment", "device_views", "batch_size"):
        assert teacher["config"][name] == student["config"][name]
    assert not same(checkpoint("logs/teacher", "best")["algorithm"], checkpoint()["algorithm"])
    groups = checkpoint()["icon"]["optimizer"]["param_groups"]
    rates = sorted({group["initial_lr"] for group in groups}, reverse=True)
    assert rates[:3] == pytest.approx([1e-3, 2e-5, 1.6e-5])


@pytest.mark.parametrize("dataset", DATASETS)
def test_erm_gets_icons_backbone_views_and_steps(dataset):
    erm, icon = (
        resolve({"algorithm": name, "dataset": dataset, "recipe": "modern"})
        for name in ("ERM", "ICON")
    )
    shared = (
        "model", "model_kwargs", "target_resolution", "augment", "additional_train_transform",
        "batch_size", "gradient_accumulation_steps", "n_epochs", "lr", "scheduler",
        "scheduler_kwargs", "head_first_steps", "uniform_over_groups", "groupby_fields",
    )  # fmt: skip
    assert [getattr(erm, name) for name in shared] == [getattr(icon, name) for name in shared]
    assert erm.icon.source_views == icon.icon.source_views
    assert erm.icon.terms == ("source",)
    assert erm.has_hub_model
    assert erm.model_kwargs == {"pretrained": True}


def test_a_dry_run_gives_the_source_of_each_value(cli, folders):
    done = cli("train --algorithm ICON -d camelyon17 --recipe modern --lr 0.5 --dry_run")
    sources = " ".join(done.err.split())
    assert done.json()["augment"] == "stain_jitter"
    assert "published: augment " in sources
    assert "your flags: algorithm, dataset, dry_run, lr, recipe" in sources
    for command in (folders, "classic . -s A -t W"):
        done = cli(command, "--recipe modern --dry_run").ok()
        assert done.json()["model"] == "facebook/dinov2-base"
        assert "head_first_steps" in done.err.partition("ours:")[2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-d poverty --recipe modern", "--recipe modern has settings for these alone"),
        ("-d poverty --lora_rank 4", "--lora_rank needs one class for each sample"),
        ("-d amazon --augment stain_jitter", "--augment needs RGB images"),
        ("-d digits --device_views", "--device_views needs RGB images"),
        ("-d digits --additional_train_transform stain_jitter", "stain_jitter needs RGB images"),
        ("-d fmow --augment copy_paste", "iwildcam"),
        ("-d iwildcam --augment copy_paste", "masks=FOLDER"),
        (
            "-d iwildcam --algorithm FixMatch --additional_train_transform weak "
            "--augment copy_paste",
            "which this run does not read",
        ),
        ("-d fmow --lora_rank 4 --freeze_backbone", "Leave out --freeze_backbone"),
        ("-d fmow --algorithm ERM --augment stain_jitter", "which this run does not read"),
    ],
)
def test_what_a_run_cannot_honour_is_refused(cli, flags, words):
    cli("train --algorithm ICON --loop builtin --dry_run", flags).refused(words)


@pytest.mark.upstream
@pytest.mark.parametrize(
    "flag",
    [
        "--recipe modern", "--lora_rank 4", "--layer_decay 0.5", "--head_first_steps 9",
        "--additional_train_transform stain_jitter", "--augment stain_jitter",
        "--device_views True", "--backbone_lr_share 0.1",
    ],
)  # fmt: skip
def test_wilds_own_algorithms_refuse_the_tuning_by_name(cli, wilds_dir, flag):
    cli("train --algorithm ERM -d camelyon17 --wilds_dir", wilds_dir, flag).refused(flag, "builtin")


def test_each_block_learns_more_slowly_than_the_next():
    backbone = timm.create_model("test_vit", num_classes=0)
    network = Network(backbone, Heads(nn.Linear(backbone.num_features, 2), 2))
    groups = {x: group for group in graded_groups(network, 1, 0.1, 0.5) for x in group["params"]}
    assert len(groups) == len(list(network.parameters()))
    rates = [groups[block.attn.qkv.weight]["lr"] for block in backbone.blocks]
    assert rates == pytest.approx([0.1 * 0.5**n for n in reversed(range(len(rates)))])
    assert groups[backbone.cls_token]["lr"] == pytest.approx(rates[0] / 2)
    assert groups[backbone.norm.weight]["lr"] == pytest.approx(0.1)
    assert groups[network.heads.classifier.weight]["lr"] == 1
    assert groups[backbone.norm.weight]["weight_decay"] == 0
    assert "weight_decay" not in groups[backbone.blocks[0].attn.qkv.weight]


def test_the_heads_learn_before_the_backbone_moves(cli, aligned_folders, monkeypatch):
    start_epoch, seen = Learner.start_epoch, {}

    def watched(learner, epoch):
        network, source = learner.network, learner.data.source
        weights = dict(network.backbone.named_parameters())
        before = {key: x.clone() for key, x in weights.items()}
        start_epoch(learner, epoch)
        (images,) = source.inputs.batch(np.arange(45), ["plain"], np.arange(45))
        right = network.eval()(images).argmax(1) == source.labels
        seen.update(accuracy=right.float().mean(), kept=same(before, weights))
        raise KeyboardInterrupt

    monkeypatch.setattr(Learner, "start_epoch", watched)
    cli(aligned_folders, TINY, "--recipe modern --algorithm ERM")
    assert seen["kept"]
    assert seen["accuracy"] > 0.5  # of three classes, from the features of random weights


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext", "test_nfnet"])
def test_merged_adapters_give_the_same_features_under_the_backbones_own_keys(name):
    torch.manual_seed(0)
    backbone, images = timm.create_model(name, num_classes=0).eval(), torch.randn(2, 3, 160, 160)
    for parameter in backbone.parameters():  # some blocks start switched off, by a gain of 0
        parameter.data += 0.05 * torch.randn_like(parameter)
    keys, before = backbone.state_dict().keys(), backbone(images)
    lora.add_adapters(backbone, 2)
    torch.testing.assert_close(backbone(images), before)
    learning = {key: x for key, x in backbone.named_parameters() if x.requires_grad}
    assert learning
    assert all("lora_" in key for key in learning)
    for parameter in learning.values():
        nn.init.normal_(parameter, std=0.1)
    merged = lora.merged(backbone)
    assert merged.state_dict().keys() == keys
    assert lora.has_adapters(backbone)
    assert not torch.equal(merged(images), before)
    torch.testing.assert_close(merged(images), backbone(images), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --augment stain_jitter"])
def test_adapt_resumes_bit_for_bit_and_predicts_as_it_scored(cli, aligned_folders, flags):
    run = aligned_folders, TINY, SHORT, "--n_epochs 2 --steps_per_epoch 4 --batch_size 4", flags
    cli(*run, "--log_dir whole").ok()
    interrupt(cli, *run)
    cli(*run, "--resume").ok()
    whole, resumed = (load_file(f"{folder}/model.safetensors") for folder in ("whole", "run"))
    assert same(whole, resumed)
    assert not any("lora" in key for key in whole)
    cli("predict run T --out again.csv").ok()
    for again, first in zip(read_csv("again.csv"), read_csv("run/predictions.csv"), strict=True):
        assert again["prediction"] == first["prediction"]
        assert float(again["confidence"]) == pytest.approx(float(first["confidence"]), abs=1e-3)


def test_a_run_killed_after_its_heads_does_not_train_them_again(cli, aligned_folders):
    run = (
        aligned_folders,
        TINY,
        SHORT,
        "--n_epochs 1 --steps_per_epoch 2 --batch_size 4 --verdict False",
    )
    cli(*run, "--log_dir whole").ok()
    interrupt(cli, *run, epoch=0, after=0)
    assert "heads first" not in cli(*run, "--resume").ok().err
    assert same(*(load_file(f"{folder}/model.safetensors") for folder in ("whole", "run")))


@pytest.mark.slow
def test_train_with_lora_resumes_bit_for_bit_and_keeps_plain_checkpoints(cli, train, loop):
    run = train("fmow"), loop, "--lora_rank 2 --n_epochs 2"
    cli(*run, "--log_dir whole").ok()
    interrupt(cli, *run)
    cli(*run, "--resume").ok()
    weights, teacher = checkpoint()["algorithm"], checkpoint("logs/teacher", "best")["algorithm"]
    assert same(checkpoint("whole")["algorithm"], weights)
    assert not any("lora" in key for key in weights)
    moved = {key for key in weights if not torch.equal(weights[key], teacher[key])}
    assert any("conv" in key for key in moved)
    assert not any("bn" in key and key.endswith(("weight", "bias")) for key in moved)

    (predictions,) = Path("logs").glob("*split?test*best_pred.csv")
    trained = predictions.read_text()
    predictions.unlink()
    cli(*run, "--eval_only").ok()
    assert predictions.read_text() == trained
    cli("export logs --out model.safetensors").ok()


def test_heads_train_first_where_only_the_new_data_has_two_views(cli, folders):
    flags = (
        "--algorithm FixMatch --head_first_steps 5 --n_epochs 1 --steps_per_epoch 1 --batch_size 4"
    )
    assert "heads first" in cli(folders, TINY, flags, "--verdict False").ok().err


def test_one_of_wilds_models_is_pretrained_too_and_its_teacher_has_the_students_rate():
    flags = {"algorithm": "ICON", "dataset": "camelyon17", "recipe": "modern", "lr": 0.01}
    flags["model"] = "densenet121"
    student = resolve(flags)
    teacher = resolve(teacher_flags(flags, student))
    assert student.model_kwargs == teacher.model_kwargs == {"pretrained": True}
    assert teacher.lr == 0.01


@pytest.mark.slow
def test_classic_trains_the_recipe(cli, folders, tmp_path):
    for ours, theirs in (("S", "amazon"), ("T", "webcam")):
        (tmp_path / "office31" / theirs).mkdir(parents=True)
        (tmp_path / ours).rename(tmp_path / "office31" / theirs / "images")
    small = "-a test_resnet --no-pretrained --image-size 32 --epochs 1 -i 3 -b 4 --lora-rank 2"
    command = "classic office31 -s A -t W --recipe modern", small
    assert "Training the heads first" in cli(*command).ok().err
    found = summary("logs/A2W")
    assert (found["config"]["optimizer"], found["config"]["device_views"]) == ("adamw", True)
    assert not any("lora" in key for key in load_file("logs/A2W/model.safetensors"))
    accuracy = found["metrics"]["target"]["acc_avg"]
    assert f"Accuracy on W: {accuracy:.4f}" in cli(*command, "--phase test").ok().out

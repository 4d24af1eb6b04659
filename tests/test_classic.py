"""`run_icon.py`: the authors' commands, and the layouts that their data sets come in."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from conftest import REPO
from own_files import CLASSES, contents, image_datasets, read_csv, write_domain
from safetensors.torch import load_file
from small import summary

from wilds_icon.adapting.epochs import SavedEpochHistory
from wilds_icon.data.readers.classic import find_domain
from wilds_icon.errors import UserError
from wilds_icon.method.terms import TERMS
from wilds_icon.runtime import processes
from wilds_icon.training.embedding import Embedder
from wilds_icon.training.learner import Learner

OFFICE_HOME = (
    "DIR -d OfficeHome -s Ar -t Cl -a resnet50 --epochs 50 --lr 0.005 --temperature 2.5 "
    "--bottleneck-dim 2048 --w-transfer 0.015 --w-st 0.5 --threshold 0.97 --log-root LOGS "
    "--batch-size 28 --con-start-epoch 0 --con-mode stats --back-cluster-start-epoch 0 --topk 5 "
    "--seed 0 --w-inv 0.1 --inv-start-epoch 10 --exp-name Ar2Cl --optim sam"
)
VISDA = (
    "DIR -d VisDA2017 -s Synthetic -t Real -a resnet50 --epochs 50 --lr 0.002 --per-class-eval "
    "--temperature 3.0 --center-crop --w-transfer 0.08 --w-st 1.0 --threshold 0.97 --log-root LOGS "
    "--batch-size 28 --optim sgd --con-start-epoch 5 --con-mode sim --w-inv 0.25 "
    "--inv-start-epoch 5 --back-cluster-start-epoch 9 --topk 3 --dim-reduction umap "
    "--reduced-dim 50 --eqinv --exp-name visda --seed 0"
)
SHORT = "--no-pretrained --image-size 32 --epochs 1 -i 2 -j 0 --precision fp32"
TINY = f"{SHORT} -a test_resnet -b 8 --bottleneck-dim 16"
FOLDERS = ("Art", "Clipart", "Product", "Real World")


def write_list(path, folder, prefix, order=CLASSES, ending="\n"):
    lines = [
        f"{prefix}{it.parent.name}/{it.name} {order.index(it.parent.name)}"
        for it in sorted(folder.glob("*/*"))
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((ending.join(lines[::-1]) + ending).encode())


def downloaded(root):
    for number, name in enumerate(FOLDERS):
        write_domain(root / "OfficeHomeDataset_10072016" / name, number, 4)


def tllib(root):
    for number, name in enumerate(it.replace(" ", "_") for it in FOLDERS):
        write_list(
            root / "image_list" / f"{name}.txt", write_domain(root / name, number, 4), f"{name}/"
        )


def absolute_lists_in_different_orders(root):
    for number, name in enumerate(FOLDERS):
        folder, plain = write_domain(root / name, number, 4), name.replace(" ", "")
        order = CLASSES[number % 3 :] + CLASSES[: number % 3]
        write_list(
            root / f"{plain}_list.txt", folder, f"/home/user/Office Home/{name}/", order, "\r\n"
        )


def dassl(root):
    for number, name in enumerate(FOLDERS):
        write_domain(root / "office_home" / name.lower().replace(" ", "_"), number, 4)


def lists_with_the_images_deeper(root):
    for number, name in enumerate(FOLDERS):
        write_list(
            root / f"{name}.txt", write_domain(root / "images" / name, number, 4), "D:\\data\\"
        )


LAYOUTS = [
    downloaded,
    tllib,
    absolute_lists_in_different_orders,
    dassl,
    lists_with_the_images_deeper,
]


def test_every_layout_of_office_home_gives_the_same_model_and_accuracy(cli):
    results = []
    for layout in LAYOUTS:
        name = layout.__name__
        Path(name).mkdir()
        layout(Path(name))
        cli("classic", name, "-d OfficeHome -s Ar -t Rw", TINY, "--exp-name", name).ok()
        run = Path("logs", name)
        results.append(
            (
                summary(run)["metrics"],
                read_csv(run / "predictions.csv"),
                load_file(run / "model.safetensors")["classifier.weight"].tolist(),
            )
        )
    assert all(result == results[0] for result in results)


def seen(root, dataset, source, target):
    labelled, new, hidden = image_datasets(
        *(find_domain(root, dataset, x) for x in (source, target))
    )
    return labelled.classes, labelled.digest, labelled.labels.tolist(), new.digest, hidden.tolist()


def test_the_layouts_of_visda_and_office_31_give_the_same_shift(tmp_path):
    for number, (visda, office) in enumerate([("train", "amazon"), ("validation", "webcam")]):
        folder = write_domain(tmp_path / "inner" / visda, number)
        write_list(folder / "image_list.txt", folder, "")
        write_list(
            tmp_path / "outer/image_list" / f"{visda}.txt",
            write_domain(tmp_path / "outer" / visda, number),
            f"{visda}/",
        )
        write_domain(tmp_path / "with" / office / "images", number)
        write_domain(tmp_path / "without" / office, number)
    shifts = [
        seen(tmp_path / name, "VisDA2017", "Synthetic", "Real") for name in ("inner", "outer")
    ]
    shifts += [seen(tmp_path / name, "Office31", "A", "W") for name in ("with", "without")]
    assert all(shift == shifts[0] for shift in shifts)
    assert shifts[0][0] == list(CLASSES)


@pytest.mark.parametrize(
    ("lines", "outcome"),
    [
        (
            "Bike/01000.png 5\n\n  Desk Lamp/02001.png\t0  ",
            ["Bike/01000.png", "Desk_Lamp/02001.png"],
        ),
        ("Bike/01000.png 0\nBike/gone.png 0", r"not in .*Bike/gone\.png"),
        ("Bike/01000.png 0\nBike/01001.png 1", "do not follow the images' folders"),
        ("Bike/01000.png", "Line 1 .* not a path and a label"),
        ("", "lists no images"),
    ],
)
def test_a_list_chooses_the_images_or_is_refused(tmp_path, lines, outcome):
    write_domain(tmp_path / "amazon", 0, 2)
    (tmp_path / "amazon_list.txt").write_text(lines)
    if isinstance(outcome, list):
        assert [sample.id for sample in find_domain(tmp_path, "Office31", "A")] == outcome
    else:
        with pytest.raises(UserError, match=outcome):
            find_domain(tmp_path, "Office31", "A")


@pytest.mark.parametrize("command", [OFFICE_HOME, VISDA])
def test_the_authors_commands_are_the_defaults(cli, command):
    bare = " ".join(command.split()[:7])
    theirs, ours = (
        cli("classic --dry_run", it, "--log-root L --exp-name E").json() for it in (command, bare)
    )
    assert theirs == ours
    assert (ours["model"], ours["log_dir"], ours["backbone_lr_share"]) == (
        "resnet50.tv_in1k",
        "L/E",
        0.1,
    )


def test_the_authors_flags_become_the_terms_that_they_mean(cli):
    config = cli("classic --dry_run", VISDA).json()
    terms = {
        term: (config[f"icon_{term}_weight"], config[f"icon_{term}_start_epoch"]) for term in TERMS
    }
    assert terms == dict.fromkeys(TERMS, (1, 0)) | {
        "neighbours": (0, 0),
        "consistency": (1, 5),
        "cluster_source": (1, 5),
        "invariance": (0.25, 5),
        "cluster_self_training": (0.5, 0),
        "entropy": (0.08, 0),
    }
    names = "confident_pairs", "same_bound", "umap_dim", "topk", "cluster_backbone_epoch"
    assert [config[f"icon_{name}"] for name in names] == ["cosine", 0.92, 50, 3, 9]


def assert_resnet_50_trained(printed, run, *, is_visda):
    assert "oracle" in printed
    assert ("\n    Desk_Lamp" in printed) == is_visda  # the table of each class's accuracy
    assert load_file(run / "model.safetensors")["bottleneck.0.weight"].shape[1] == 2048
    assert ("eqinv_contrast" in pd.read_csv(run / "terms.csv")) == is_visda


@pytest.mark.slow
def test_the_authors_script_and_command_for_office_home_train_a_resnet_50(tmp_path):
    for number, domain in enumerate(["Art", "Clipart"]):
        write_domain(tmp_path / "DIR" / domain, number, 10)
    command = [sys.executable, REPO / "run_icon.py", *f"{OFFICE_HOME} {SHORT} -i 1 -j 1".split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert_resnet_50_trained(done.stdout, tmp_path / "LOGS/Ar2Cl", is_visda=False)


@pytest.mark.slow
def test_the_authors_command_for_visda_trains_a_resnet_50(cli):
    for number, domain in enumerate(["train", "validation"]):
        write_domain(Path("DIR", domain), number, 10)
    printed = cli("classic", VISDA, SHORT).ok().out
    assert_resnet_50_trained(printed, Path("LOGS/visda"), is_visda=True)


def test_sam_takes_two_passes_but_advances_the_memories_and_the_rate_once(cli, monkeypatch):
    learners, stores, loss, restore = [], [], Learner.loss, SavedEpochHistory.restore
    monkeypatch.setattr(
        Learner, "loss", lambda self, *args: learners.append(self) or loss(self, *args)
    )
    monkeypatch.setattr(
        SavedEpochHistory, "restore", lambda self: stores.append(self) or restore(self)
    )
    downloaded(Path("DIR"))
    cli("classic DIR -d OfficeHome -s Ar -t Cl", TINY, "-i 3 --eqinv --con-mode sim").ok()
    objective, optimizer = learners[0].objective, stores[0].optimization.optimizer
    assert len(learners) == 6
    assert len(objective.confident_pairs.pool) == 3
    assert objective.environments.memory[:, 2].sum() == 3 * 8
    rate = 0.005 * (1 + 0.001 * 3) ** -0.75
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([rate / 10, rate])
    cli(
        "classic DIR -d OfficeHome -s Ar -t Cl",
        TINY,
        "-i 3 --eqinv --con-mode sim --optim sgd --overwrite",
    ).ok()
    assert not torch.equal(
        learners[0].network.heads.classifier.bias, learners[-1].network.heads.classifier.bias
    )


def test_the_features_for_umap_are_sent_to_other_processes_once(cli, monkeypatch):
    sent, fitted = [], []

    def fit(_, features):
        fitted.append(features)
        return SimpleNamespace(embedding_=features[:, :8].numpy())

    monkeypatch.setattr(processes, "collect", lambda x: sent.append(len(pickle.dumps(x))) or [x])
    monkeypatch.setattr(Embedder, "_fit", fit)
    for number, domain in enumerate(["train", "validation"]):
        write_domain(Path("DIR", domain), number, 16)
    cli("classic DIR -d VisDA2017 -s Synthetic -t Real", TINY, "--reduced-dim 8").ok()
    (features,) = fitted
    assert len(features.unique(dim=0)) == len(features) == 96
    # The largest message holds one domain's features, or T's before and after the bottleneck.
    assert max(sent) < 1.75 * features[:48].nbytes


@pytest.mark.usefixtures("no_pictures")
def test_phase_test_scores_the_saved_model_and_phase_analysis_reports_on_it(cli):
    tllib(Path("DIR"))
    command = "classic DIR -d OfficeHome -s Ar -t Cl", TINY
    cli(*command, "--phase train").ok()
    before, scores = contents("logs"), summary("logs/Ar2Cl")["metrics"]["target"]
    shutil.rmtree("DIR/Art")
    printed = cli(*command, "--phase test --overwrite").ok().out
    assert f"Accuracy on Cl: {scores['acc_avg']:.4f}" in printed

    # In this domain, each image lies in the folder of the class that the model gives it.
    for row in read_csv("logs/Ar2Cl/predictions.csv"):
        folder = Path("other/Product", row["prediction"])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("DIR/Clipart", row["id"]), folder)
    other = "classic other -d OfficeHome -s Ar -t Pr --exp-name Ar2Cl --phase test"
    printed = cli(other, "--per-class-eval").ok().out
    assert scores["acc_avg"] < 1
    assert all(words in printed for words in ("from Ar to Cl", "on Pr: 1.0000", folder.name))
    assert contents("logs") == before

    assert "report.html" in cli(*command, "--phase analysis").ok().out
    assert "A map of both" in Path("logs/Ar2Cl/report.html").read_text(encoding="utf-8")

    for folder in list(Path("other/Product").iterdir()):
        folder.rename(folder.with_name(f"no {folder.name}"))
    cli(other).refused("none of the classes", "Bike")
    Path("logs/Ar2Cl/summary.json").unlink()
    cli(*command, "--phase test").refused("has not finished", "--resume")


@pytest.mark.slow
def test_one_command_runs_the_twelve_transfers_and_prints_the_table(cli):
    downloaded(Path("DIR"))
    flags = "classic DIR -d OfficeHome --all --optim sgd", TINY
    table = cli(*flags).ok().out.splitlines()[-4:]
    header, _, ours, oracle = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    assert (header[1:5], header[-2:]) == (["Ar>Cl", "Ar>Pr", "Ar>Rw", "Cl>Ar"], ["Rw>Pr", "Avg"])
    scores = [
        100 * summary(Path("logs", it.replace(">", "2")))["metrics"]["target"]["acc_avg"]
        for it in header[1:-1]
    ]
    assert ours == ["ICON", *(f"{x:.1f}" for x in [*scores, sum(scores) / 12])]
    assert oracle[0] == "oracle"
    shutil.rmtree("logs/Pr2Cl")
    again = cli(*flags).ok()
    assert (again.err.count("has finished"), again.out.splitlines()[-4:]) == (11, table)
    assert cli(*flags, "--phase test").ok().out.splitlines()[-3:] == table[:3]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-s Ar -t Cl", ["DIR", "Art/CLASS/*.jpg", "image_list/Art.txt"]),
        ("--all", ["Art/CLASS/*.jpg"]),
        ("-s Art -t Cl", ["Ar, Cl, Pr, Rw"]),
        ("-s Ar", ["--target", "--all"]),
        ("-s Ar --all", ["Leave out --source"]),
        ("-s Ar -t Cl --w-inv -1", ["--w-inv must be at least 0"]),
        ("-s Ar -t Cl -i 0", ["--iters-per-epoch must"]),
        ("-s Ar -t Cl --con-mode gt", ["stats", "sim"]),
        ("-s Ar -t Cl --phase test", ["no finished run", "Ar2Cl", "--exp-name"]),
        ("--all --phase test", ["no finished run", "Ar2Cl"]),
        ("-s Ar -t Cl --phase analysis", ["no finished run", "Ar2Cl"]),
    ],
)
def test_a_mistake_is_named_in_the_authors_spelling(cli, flags, words):
    cli("classic DIR -d OfficeHome", flags).refused(*words)
    assert not Path("logs").exists()

"""Whole runs with a GPU's defaults: on a simulated GPU and, marked `gpu`, on a real one."""

import pickle
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import PartialState
from own_files import CLASSES, measurements, write_domain
from own_models import save_model
from small import QUICK, SMALL, STATEFUL, interrupt, summary
from test_miniatures import FROM_THE_START, LENIENT, SHARE

from wilds_icon.data.device_views import DRAWS, OPERATIONS, BatchViews
from wilds_icon.data.image_views import StainJitter, TissueJitter
from wilds_icon.estimators import ICONClassifier, ICONRegressor
from wilds_icon.method.terms import TERMS

pytestmark = pytest.mark.usefixtures("gpu")
slow = pytest.mark.slow
DIGITS = "train --algorithm ICON --dataset digits --frac 0.03 --n_epochs 2"
STEPS = "--n_epochs 2 --steps_per_epoch 2 --batch_size 4"
TUNED = f"{STEPS} --head_first_steps 3"


@contextmanager
def without_a_gpu():
    with (
        patch.object(torch.cuda, "is_available", lambda: False),
        patch.dict(PartialState._shared_state, clear=True),
    ):
        yield


def stop_and_resume(cli, *flags, **when):
    """Interrupt a run after its baseline or its teacher, and then finish it."""
    stopped = interrupt(cli, *flags, **{"epoch": 1, "after": 1} | when)
    resumed = cli(*flags, "--resume").ok()
    assert "on cuda" in stopped.err
    assert "Resuming" in resumed.err + resumed.out
    return stopped


def stop_and_resume_on_a_table(cli, *flags):
    """A table's loss reads no new data, so the baseline's two steps are counted too."""
    stop_and_resume(cli, *flags, adapting=False, after=3)


def assert_predicts_alike_without_a_gpu(cli, run, data, flags="--probabilities"):
    """The run predicts on the GPU as its exported file does on a CPU."""
    cli("predict", run, data, flags, "--features features.npy --out gpu.csv").ok()
    cli("export", run, "--out exported.safetensors").ok()
    with without_a_gpu():
        cli("predict exported.safetensors", data, flags, "--out cpu.csv").ok()
    on_gpu, on_cpu = (pd.read_csv(f"{x}.csv").select_dtypes(float) for x in ("gpu", "cpu"))
    assert on_cpu.size
    np.testing.assert_allclose(on_gpu[on_cpu.columns], on_cpu, atol=0.02)  # a GPU may use TF32


@slow
@pytest.mark.usefixtures("linear_umap", "no_pictures")
def test_train_resumes_evaluates_reports_and_exports(cli, loop):
    short = "--gradient_accumulation_steps 2 --icon_umap_dim 8 --icon_umap_samples 50"
    flags = DIGITS, STATEFUL, short, "--batch_size 34 --unlabeled_batch_size 16", loop
    is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    assert ("in bf16" in stop_and_resume(cli, *flags, after=2).err) == is_native
    cli(*flags, "--eval_only").ok()
    *_, again = pd.read_csv("logs/test_eval.csv")["acc_avg"]
    assert again == pytest.approx(summary()["metrics"]["test"]["acc_avg"], abs=0.03)
    with without_a_gpu():
        cli(*flags, "--eval_only").ok()
    cli("report logs").ok()


@slow
def test_a_trial_tells_the_gpus_memory(cli):
    assert "Peak memory of a GPU" in cli(DIGITS, "--batch_size 4 --trial").ok().out


@slow
@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize(
    "dataset", ["iwildcam", "poverty", "ogb-molpcba", "globalwheat", "civilcomments"]
)
def test_each_kind_of_data_set_trains_and_resumes(cli, miniature, dataset):
    flags = "train --algorithm ICON -d", dataset, "--root_dir", miniature(dataset)
    short = QUICK, SHARE[dataset], SMALL[dataset], FROM_THE_START, "--gradient_accumulation_steps 1"
    stop_and_resume(cli, *flags, *short, LENIENT.get(dataset, ""), epoch=0)
    assert np.isfinite(pd.read_csv("logs/terms.csv")[["source", "cluster"]]).all(axis=None)


@pytest.mark.usefixtures("small_models")
@slow
@pytest.mark.parametrize("dataset", ["digits", "globalwheat"])
def test_a_model_learns_from_its_own_guesses(cli, miniature, dataset):
    if dataset == "digits":
        weights = [
            f"--icon_{x}_weight 0.5 --icon_{x}_start_epoch 0" for x in TERMS if x != "source"
        ]
        flags = ["--icon_self_training fixmatch --icon_confident_pairs cosine", *weights]
    else:
        flags = ["--icon_self_training pseudo_label --frac 0.6 --root_dir", miniature(dataset)]
    cli(DIGITS, QUICK, SMALL.get(dataset, ""), "--dataset", dataset, flags).ok()
    assert np.isfinite(pd.read_csv("logs/terms.csv")["self_training"]).all()


@slow
def test_the_main_command_trains(cli, miniature):
    """It is not resumed, since this data set takes long to open."""
    data = "-d camelyon17 --frac 0.04 --unlabeled_frac 0.001 --root_dir", miniature("camelyon17")
    small = "--model texture_cnn --target_resolution 32 32 --n_epochs 2"
    assert "on cuda" in cli("train --algorithm ICON", *data, QUICK, small).ok().err


@slow
def test_the_modern_recipe_trains_through_workers_and_exports(cli, miniature, tmp_path):
    save_model(tmp_path / "dino", "dinov2", bare=True)
    data = "-d iwildcam --frac 0.4 --evaluate_all_splits False --root_dir", miniature("iwildcam")
    flags = "--recipe modern --model dino --target_resolution 32 32 --head_first_steps 3"
    workers = "--loader_kwargs num_workers=1 --unlabeled_loader_kwargs num_workers=1"
    stop_and_resume(
        cli, "train --algorithm ICON", *data, QUICK, flags, workers, "--lora_rank 2", epoch=0
    )
    assert_predicts_alike_without_a_gpu(cli, "logs", write_domain(tmp_path / "T", 3, 2))


@pytest.mark.upstream
@pytest.mark.parametrize("algorithm", ["FixMatch", "NoisyStudent"])
def test_a_checkouts_own_algorithm_trains_and_resumes(cli, wilds_dir, algorithm):
    flags = DIGITS, "--teacher_n_epochs 1 --wilds_dir", wilds_dir, "--algorithm", algorithm
    cli(*flags, "--n_epochs 1").ok()
    assert "Resuming" in cli(*flags, "--resume").ok().out


@slow
def test_a_sweep_is_submitted(cli, miniature, launched):
    data = "-d iwildcam --root_dir", miniature("iwildcam")
    swept = cli("sweep", *data, QUICK, SMALL["iwildcam"], "--algorithm ERM --log_dir sweep").ok()
    assert "on cuda" in swept.err
    with without_a_gpu():
        cli("submit sweep --out submission.tar.gz").ok()


@slow
def test_pretrain_resumes_and_train_starts_from_it(cli, miniature):
    pytest.importorskip("lightly")
    from wilds_icon.wilds.pretrain import Pretrainer

    data = "-d fmow --frac 0.3 --unlabeled_frac 0.3 --root_dir", miniature("fmow")
    small = "--model small_cnn --model_kwargs pretrained=False --loader_kwargs num_workers=0"
    swav = "--batch_size 16 --prototypes 6 --crop_counts 2 1 --crop_sizes 16 8 --n_epochs 2"
    flags, train_epoch = ("pretrain", *data, small, swav, "--log_dir swav"), Pretrainer.train_epoch

    def interrupted(pretrainer, epoch):
        assert next(pretrainer.parallel.parameters()).is_cuda
        if epoch:
            raise KeyboardInterrupt
        return train_epoch(pretrainer, epoch)

    with patch.object(Pretrainer, "train_epoch", interrupted):
        assert cli(*flags).status == 130
    weights = cli(*flags, "--resume").ok().out.split()[-1]
    erm = "--algorithm ERM --target_resolution 16 16 --evaluate_all_splits False"
    cli("train", *data, small, QUICK, erm, "--pretrained_model_path", weights).ok()


@slow
@pytest.mark.usefixtures("no_pictures")
def test_adapt_fine_tunes_a_transformer_offline_and_every_command_reads_its_run(
    cli, aligned_folders, tmp_path
):
    save_model(tmp_path / "dino", "dinov2", bare=True)
    stop_and_resume(cli, aligned_folders, TUNED, "--model dino --image_size 32")
    assert not summary("run")["config"]["freeze_backbone"]
    assert_predicts_alike_without_a_gpu(cli, "run", "T")
    cli("suggest run --n 3 --out to_label.csv").ok()
    cli("report run").ok()
    cli("export run --out folder").ok()


@slow
@pytest.mark.parametrize(
    "flags",
    [
        "--freeze_backbone --strong_views 2 --unknown",
        "--recipe modern --lora_rank 2 --augment stain_jitter --head_first_steps 3",
        "--recipe paper --optimizer sam --gradient_accumulation_steps 2",
        "--algorithm NoisyStudent --optimizer sgd",
    ],
)
def test_adapt_on_images_with_other_recipes(cli, aligned_folders, tmp_path, flags):
    save_model(tmp_path / "vit", "test_vit", bare=True)
    after = 4 if "sam" in flags else 1  # the losses of one step
    stop_and_resume(
        cli, aligned_folders, STEPS, "--model vit --image_size 32 --workers 0", flags, after=after
    )
    assert_predicts_alike_without_a_gpu(cli, "run", "T")


@slow
@pytest.mark.usefixtures("joint_model")
def test_adapt_reads_class_names_with_a_model_of_images_and_texts(cli, aligned_folders):
    stop_and_resume(cli, aligned_folders, TUNED, "--image_size 32 --workers 0 --model joint")
    assert_predicts_alike_without_a_gpu(cli, "run", "T")


@slow
def test_adapt_starts_from_a_users_classifier_and_learns_from_given_labels(
    cli, aligned_folders, tmp_path
):
    save_model(tmp_path / "mine", "vit")
    paths = sorted(Path("T").glob("*/*"))[::4]
    labels = {"id": [x.relative_to("T").as_posix() for x in paths]}
    pd.DataFrame(labels | {"label": [x.parent.name for x in paths]}).to_csv("few.csv", index=False)
    flags = "--model mine --workers 0 --target_labels few.csv --model_classes", list(CLASSES)
    stop_and_resume(cli, aligned_folders, STEPS, *flags)
    assert_predicts_alike_without_a_gpu(cli, "run", "T")


@slow
def test_adapt_on_texts(cli, tables):
    stop_and_resume(cli, tables, STEPS, "--precision auto")
    assert_predicts_alike_without_a_gpu(cli, "run", "T.csv")


@pytest.mark.parametrize(
    "task", ["", pytest.param("--task regression --label_column a", marks=slow)]
)
def test_adapt_on_a_table(cli, numbers, task):
    stop_and_resume_on_a_table(cli, numbers, STEPS, task)
    assert_predicts_alike_without_a_gpu(cli, "run", "T.csv", "")


@slow
def test_adapt_on_several_labels(cli, numbers):
    for name in ("S.csv", "T.csv"):
        table = pd.read_csv(name)
        label = table.pop("label")
        table.assign(p=1 * (label == "ash"), q=1 * (label != "elm")).to_csv(name, index=False)
    stop_and_resume_on_a_table(cli, numbers, STEPS, "--task multilabel --label_columns p q")
    assert_predicts_alike_without_a_gpu(cli, "run", "T.csv")


@slow
def test_a_run_is_exported_as_onnx(cli, numbers):
    runtime = pytest.importorskip("onnxruntime")
    cli(numbers, STEPS, "--algorithm ERM").ok()
    cli("export run --out model.onnx").ok()
    assert runtime.InferenceSession("model.onnx").get_outputs()[0].shape[1] == 3


@pytest.mark.usefixtures("linear_umap")
@slow
@pytest.mark.parametrize("flags", ["", "--optim sgd --dim-reduction umap --reduced-dim 8 --eqinv"])
def test_classic_resumes_and_is_tested(cli, tmp_path, flags):
    write_domain(tmp_path / "office" / "amazon", 0, 4)
    write_domain(tmp_path / "office" / "dslr", 3, 4)
    command = "classic office -s A -t D -a test_resnet --no-pretrained --image-size 32 -j 0", flags
    short = "--bottleneck-dim 16 --epochs 2 -i 2 -b 8 --inv-start-epoch 1"
    stop_and_resume(cli, *command, short, after=1 if flags else 2)  # SAM takes two losses a step
    cli(*command, short, "--phase test").ok()


@pytest.mark.parametrize(("kind", "label"), [(ICONClassifier, "label"), (ICONRegressor, "a")])
def test_an_estimator_fits_and_its_pickle_predicts_without_a_gpu(kind, label):
    source, target = measurements(), measurements(drift=5, seed=1).drop(columns=label)
    estimator = kind(n_epochs=2, settings={"steps_per_epoch": 2})
    estimator.fit(source.drop(columns=label), source[label], target)
    method = "predict_proba" if kind is ICONClassifier else "predict"
    expected, pickled = getattr(estimator, method)(target), pickle.dumps(estimator)
    with without_a_gpu():
        found = getattr(pickle.loads(pickled), method)(target)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@slow
def test_an_estimator_fine_tunes_a_module_that_is_on_the_gpu(tmp_path):
    module = save_model(tmp_path / "mine", "test_resnet").cuda()
    source, target = (sorted(write_domain(tmp_path / x, len(x)).glob("*/*")) for x in ("S", "new"))
    settings = {"steps_per_epoch": 2, "batch_size": 8, "image_size": 32, "head_first_steps": 3}
    estimator = ICONClassifier(module, freeze_backbone=False, n_epochs=1, settings=settings)
    estimator.fit(source, [path.parent.name for path in source], target)
    np.testing.assert_allclose(estimator.predict_proba(target).sum(1), np.ones(24), rtol=1e-5)
    assert next(module.parameters()).is_cuda


@pytest.mark.parametrize(("random_crop", "stains"), [(False, TissueJitter), (True, StainJitter)])
def test_every_view_that_is_made_on_the_gpu_is_the_cpus(random_crop, stains):
    views = BatchViews(side=12, n_operations=1, random_crop=random_crop, colour_jitter=True)
    count, generator = len(OPERATIONS), torch.Generator().manual_seed(0)
    draws = torch.rand(count, views.n_draws, generator=generator)
    draws[:, sum(DRAWS)] = (torch.arange(count) + 0.5) / count  # each operation once
    squares = torch.randint(256, (count, 3, 8, 8), dtype=torch.uint8, generator=generator)
    made = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        made.append(views(squares.to(device), "strong", draws, stains()))
    assert made[1].is_cuda
    assert (made[0].float() - made[1].float().cpu()).abs().mean() < 2  # of 255


def test_doctor_names_the_gpu(cli):
    assert torch.cuda.get_device_name(0) in cli("doctor").out

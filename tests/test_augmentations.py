"""The augmentations that are aimed at a shift, and the views that a device makes."""

from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own_files import FROZEN
from PIL import Image
from small import QUICK, SMALL, checkpoint, summary
from torchvision.transforms.functional import pil_to_tensor

from wilds_icon.data import device_views as batched
from wilds_icon.data.batches import BatchRequest
from wilds_icon.data.device_views import BatchViews
from wilds_icon.data.image_views import StainJitter, TissueJitter
from wilds_icon.errors import UserError
from wilds_icon.wilds.data import views as randaugment
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.data.training_data import wilds_training_data
from wilds_icon.wilds.data.views import CopyPaste, build_views
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

NO_WORKERS = {"loader_kwargs": {"num_workers": 0}, "unlabeled_loader_kwargs": {"num_workers": 0}}
seeds = st.integers(0, 2**32 - 1)


def smooth_image(seed, side=48):
    pixels = np.random.default_rng(seed).integers(30, 220, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)


def shift_of(root, dataset, **flags):
    flags = {"algorithm": "ICON", "dataset": dataset, "root_dir": str(root)} | NO_WORKERS | flags
    config = resolve(flags)
    datasets = Datasets(config)
    return wilds_training_data(
        config, datasets.subsets(config), build_views(config, datasets.labeled)
    )


@given(seeds, st.floats(0, 0.3))
def test_stain_jitter_follows_its_formula(seed, sigma):
    rng = np.random.default_rng(seed)
    pixels, draws = rng.integers(256, size=(3, 5, 4, 3)) / 255, rng.random((3, 7))
    mixing = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
    stains = -np.log(255 * pixels + 1e-6) @ np.linalg.inv(mixing)
    scale, shift = (sigma * (2 * draws[:, None, None, i : i + 3] - 1) for i in (1, 4))
    expected = ((np.exp(-(stains * (1 + scale) + shift) @ mixing) - 1e-6) / 255).clip(0, 1)
    images = torch.tensor(pixels).float().permute(0, 3, 1, 2)
    found = StainJitter(sigma, 1).on_batch(images, torch.tensor(draws).float())
    np.testing.assert_allclose(found.permute(0, 2, 3, 1), expected, atol=1e-4)


def test_stain_jitter_changes_the_published_share_of_images_and_leaves_the_rest_whole():
    torch.manual_seed(0)
    image = smooth_image(0, 8)
    changed = [StainJitter()(None, image).tobytes() != image.tobytes() for _ in range(1000)]
    assert np.mean(changed) == pytest.approx(0.568, abs=0.04)


@given(seeds)
def test_tissue_jitter_follows_its_formula(seed):
    rng = np.random.default_rng(seed)
    pixels, draws = rng.integers(256, size=(4, 4, 3)) / 255, rng.random(7, np.float32)
    signed = 2 * draws[1:] - 1
    density = -np.log((254 * np.rot90(pixels, int(4 * draws[0])) + 1) / 255)
    stains = 0.125 * signed[4:] @ np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
    density = density * np.exp(0.5 * signed[:3] + 0.3 * signed[3]) + stains
    expected = ((255 * np.exp(-density) - 1) / 254).clip(0, 1)
    image = torch.tensor(pixels).float().permute(2, 0, 1)
    (found,) = TissueJitter().on_batch(image[None], torch.tensor(draws)[None])
    np.testing.assert_allclose(found.permute(1, 2, 0), expected, atol=1e-4)


@given(seeds)
def test_tissue_jitter_is_the_same_in_a_loader_and_on_a_device(seed):
    image = smooth_image(seed, 8)
    torch.manual_seed(seed)
    in_loader = pil_to_tensor(TissueJitter()(None, image))
    torch.manual_seed(seed)
    (on_device,) = TissueJitter().on_batch(pil_to_tensor(image)[None] / 255, torch.rand(1, 7))
    assert (255 * on_device - in_loader).abs().max() < 0.51


@pytest.mark.parametrize("number", range(len(randaugment.OPERATIONS)))
def test_each_batched_operation_is_the_one_of_single_images(number):
    (single, *its_range), (whole, low, high) = (
        module.OPERATIONS[number] for module in (randaugment, batched)
    )
    shares, images = torch.tensor([0.1, 0.45, 0.9]), [smooth_image(seed) for seed in range(3)]
    found = whole(torch.stack(list(map(pil_to_tensor, images))) / 255, low + shares * (high - low))
    for image, share, own in zip(images, shares.tolist(), found, strict=True):
        expected = pil_to_tensor(single(image, its_range[0] + share * np.diff(its_range).item()))
        assert (255 * own - expected).abs().mean() < 3.5  # Pillow takes the nearest pixel


@given(seeds, st.booleans(), st.sampled_from([24, 32, 40]))
def test_an_images_views_do_not_depend_on_the_rest_of_its_batch(seed, random_crop, side):
    generator = torch.Generator().manual_seed(seed)
    views = BatchViews(side=side, n_operations=2, random_crop=random_crop, colour_jitter=True)
    squares = torch.randint(256, (5, 3, 32, 32), dtype=torch.uint8, generator=generator)
    draws, before = torch.rand(5, views.n_draws, generator=generator), squares.clone()
    together = views(squares, "strong", draws, StainJitter())
    alone = views(squares[3:4], "strong", draws[3:4], StainJitter())
    assert together.shape == (5, 3, side, side)
    assert (together[3].float() - alone[0]).abs().mean() < 0.1
    assert torch.equal(squares, before)


@given(seeds)
def test_a_random_crop_stays_within_its_image(seed):
    draws = torch.rand(8, batched.CROP_DRAWS, generator=torch.Generator().manual_seed(seed))
    ramp = torch.linspace(0, 1, 64).expand(8, 3, 64, 64)
    crops = batched.random_crop(ramp, draws, 16)
    assert (crops.diff(dim=3) > 0).all()  # beyond the edge, its value would repeat
    assert (crops[..., -1] - crops[..., 0]).min() > 0.2


@pytest.mark.parametrize(
    ("dataset", "side"), [("iwildcam", 24), pytest.param("camelyon17", 112, marks=pytest.mark.slow)]
)
def test_the_device_makes_the_loaders_plain_view_from_one_small_copy(miniature, dataset, side):
    flags = {"algorithm": "ERM", "target_resolution": (side, side)}
    theirs, ours = (
        shift_of(miniature(dataset), dataset, device_views=on, **flags).source
        for on in (False, True)
    )
    rows = np.arange(4)
    expected, found = (next(iter(it.in_order(rows))).views["plain"] for it in (theirs, ours))
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
    sent = ours[BatchRequest(rows, ("weak", "strong"), rows, rows)].views
    assert sent["squares"].dtype == torch.uint8
    assert sent["squares"].shape == (4, 3, min(side, 96), min(side, 96))
    assert not sent["copies"]


def test_each_image_of_a_training_batch_has_draws_of_its_own(miniature):
    flags = {"algorithm": "ERM", "dataset": "fmow", "root_dir": miniature("fmow")} | NO_WORKERS
    flags |= {"additional_train_transform": "randaugment", "model": "small_cnn", "batch_size": 8}
    config = resolve(flags | {"device_views": True, "model_kwargs": {"pretrained": False}})
    learner = BuiltinLoop().learner(config, Datasets(config))
    orders = islice(learner.sampler.requests(0, 0, 0, None), 2)
    draws = torch.cat([learner.data.source[order].views["draws"][0] for order in orders])
    assert len(draws.unique(dim=0)) == 16


@pytest.mark.parametrize("device_views", [False, True])
def test_stain_jitter_as_the_transform_takes_randaugments_place(miniature, device_views):
    def views(probability):
        source = shift_of(
            miniature("fmow"),
            "fmow",
            target_resolution=(32, 32),
            algorithm="ERM",
            additional_train_transform="stain_jitter",
            augment_kwargs={"probability": probability},
            device_views=device_views,
        ).source
        return source.inputs.batch(np.arange(6), ("plain", "weak", "strong"), np.arange(6))

    def unchanged(plain, other):
        gaps = [(plain - x).flatten(1).abs().amax(1) for x in (other, other.flip(3))]
        return torch.minimum(*gaps) < 1e-3

    plain, weak, strong = views(1)
    assert unchanged(plain, weak).all()
    assert not unchanged(plain, strong).any()
    assert unchanged(plain, views(0)[2]).all()


@pytest.mark.parametrize("algorithm", ["ERM", "FixMatch", "PseudoLabel", "NoisyStudent", "ICON"])
def test_every_algorithm_learns_from_stain_jitter(cli, miniature, algorithm):
    def weights(sigma):
        cli(
            f"train -d fmow --algorithm {algorithm} --loop builtin --overwrite --root_dir",
            miniature("fmow"),
            f"{QUICK} {SMALL['fmow']} --frac 0.25 --evaluate_all_splits False --save_best {taught}",
            f"--additional_train_transform stain_jitter --augment_kwargs sigma={sigma}",
        ).ok()
        return checkpoint()["algorithm"]

    taught = algorithm in ("NoisyStudent", "ICON")
    first, second = weights(0), weights(0.2)
    assert any(not torch.equal(first[key], second[key]) for key in first)
    if taught:
        assert summary("logs/teacher")["config"]["additional_train_transform"] == "stain_jitter"


@pytest.fixture
def masks(miniature, tmp_path):
    """Masks of the left half of each training image, and the subset that they belong to."""
    config = resolve({"algorithm": "ERM", "dataset": "iwildcam", "root_dir": miniature("iwildcam")})
    subset = Datasets(config).subsets(config).splits["train"]
    (tmp_path / "masks").mkdir()
    for row in subset.indices:
        name = Path(subset.dataset._input_array[row]).stem
        Image.fromarray(np.array([[1, 0]] * 2, np.uint8)).save(tmp_path / f"masks/{name}.png")
    return tmp_path / "masks", subset


def test_copy_paste_keeps_the_animal_before_another_cameras_empty_frame(masks):
    folder, subset = masks
    dataset, paste = subset.dataset, CopyPaste(subset, str(folder), probability=1)
    cameras, labels = dataset.metadata_array[:, 0], dataset.y_array
    for row in subset.indices[:12]:
        image = dataset.get_input(row).convert("RGB")
        before, after = (np.asarray(x) for x in (image, paste(row, image)))
        half = before.shape[1] // 2
        assert np.array_equal(before[:, :half], after[:, :half])
        others = [x for x in subset.indices if labels[x] == 0 and cameras[x] != cameras[row]]
        frames = (
            [dataset.get_input(x).resize(image.size) for x in others] if labels[row] else [image]
        )
        assert any(np.array_equal(np.asarray(x)[:, half:], after[:, half:]) for x in frames)
    with pytest.raises(UserError, match="has no mask"):
        CopyPaste(subset, str(folder / "absent"))


def test_a_run_pastes_only_in_the_labelled_data(masks, miniature):
    flags = {"augment": "copy_paste", "augment_kwargs": {"masks": str(masks[0]), "probability": 1}}
    shift = shift_of(miniature("iwildcam"), "iwildcam", device_views=True, **flags)
    rows = np.arange(12)
    source, target = (
        split[BatchRequest(rows, ("weak", "strong"), rows, rows)].views
        for split in (shift.source, shift.target)
    )
    assert not torch.equal(source["copies"][1], source["squares"])
    assert not target["copies"]


@pytest.fixture
def own_module(tmp_path, monkeypatch, request):
    """Writes a module in the current folder, under a name of the test's own."""
    name = f"mine_{abs(hash(request.node.name))}"
    monkeypatch.syspath_prepend(tmp_path)

    def write(body):
        (tmp_path / f"{name}.py").write_text(f"def change(image, angle=90):\n    return {body}\n")
        return f"--augment {name}:change"

    return write


@pytest.mark.parametrize("more", ["", "--device_views"])
def test_a_users_function_makes_the_strong_view_and_its_features(cli, folders, own_module, more):
    def strong_features(*flags):
        cli(folders, FROZEN, more, "--algorithm ERM --overwrite --cache_dir cache", *flags).ok()
        return {path.name: path.read_bytes() for path in Path("cache").iterdir()}

    augment = own_module("image.rotate(angle)")
    strong_features()
    strong_features(augment)
    assert summary("run")["config"]["icon_both_views"]
    found = strong_features(augment, "--augment_kwargs angle=45")
    assert len(set(found.values())) == 6  # of S and T, each time
    own_module("image.rotate(angle)  # edited")
    assert len(strong_features(augment)) == 8


def test_a_bad_augmentation_is_refused_before_anything_is_written(cli, folders, own_module):
    cli(folders, FROZEN, own_module("[image]")).refused("must return a PIL image", "list")
    cli(folders, FROZEN, "--augment absent:change").refused("Cannot import --augment absent:change")
    cli(folders, FROZEN, "--augment stain_jiter").refused("Did you mean stain_jitter?")
    cli(folders, FROZEN, "--augment copy_paste").refused("iwildcam")
    stains = "--augment stain_jitter --augment_kwargs"
    cli(folders, FROZEN, stains, "strength=1").refused("--augment_kwargs", "strength")
    cli(folders, FROZEN, stains, "sigma=2").refused("sigma must be between 0 and 1")
    assert not Path("run/config.json").exists()

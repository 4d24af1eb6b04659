"""The built-in models are WILDS' own: the same keys, and the same outputs from the same weights."""

import pytest
import torch
from small import QUICK, REAL, SMALL, checkpoint
from torch import nn

from wilds_icon.cli.main import build_parser
from wilds_icon.errors import UserError
from wilds_icon.method.heads import Heads
from wilds_icon.models.network import Network
from wilds_icon.models.text import DISTILBERT
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.models.backbones import build_backbone
from wilds_icon.wilds.models.weights import export_weights, load_weights
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

MODELS = {"poverty": REAL["poverty"], "globalwheat": REAL["globalwheat"], "ogb-molpcba": ""}
MODELS["amazon"] = SMALL["amazon"]
ONE_LAYER = {"n_layers": 1}


@pytest.fixture
def flags_of(miniature, tmp_path):
    def parse(dataset, algorithm):
        words = f"train -d {dataset} --algorithm {algorithm} {QUICK} {MODELS[dataset]}".split()
        flags = vars(build_parser().parse_args(words))
        del flags["command"], flags["teacher_n_epochs"]
        return flags | {
            "root_dir": str(miniature(dataset)),
            "log_dir": str(tmp_path),
            "precision": "fp32",
        }

    return parse


def wilds_model(wilds_loop, flags, datasets):
    namespace = wilds_loop.hooks.namespace_of(wilds_loop.configure(flags | {"loop": "wilds"}))
    n_outputs = wilds_loop.run_expt.infer_d_out(datasets.labeled, namespace)
    return wilds_loop.additions._initialize_model(namespace, n_outputs)


@pytest.mark.upstream
@pytest.mark.parametrize("dataset", MODELS)
def test_wilds_own_model_takes_our_weights_and_gives_our_outputs(wilds_loop, flags_of, dataset):
    config = resolve(flags := flags_of(dataset, "ERM"))
    learner = BuiltinLoop().learner(config, datasets := Datasets(config))
    ours, theirs = learner.network, wilds_model(wilds_loop, flags, datasets)
    with torch.no_grad():
        for parameter in ours.parameters():  # some start at 0
            parameter += 0.01 * torch.randn_like(parameter) * (not parameter.any())
    weights = export_weights(config.model, ours.backbone, ours.heads.classifier)
    theirs.load_state_dict({key.removeprefix("model."): value for key, value in weights.items()})

    batch = next(iter(learner.source_loader))
    (inputs,) = batch.views.values()
    with torch.no_grad():
        found, expected = ours.eval()(inputs), theirs.eval()(inputs)
        if dataset == "globalwheat":
            assert all(image.pop("losses") == {} for image in expected)
            torch.manual_seed(0)
            (regions,) = ours.train().regions(inputs[:1], batch.labels[:1], detect=True)
            torch.manual_seed(0)
            (trained,) = theirs.train()(inputs[:1], batch.labels[:1])
            torch.testing.assert_close(regions.loss, sum(trained.pop("losses").values()))
            torch.testing.assert_close(regions.detections, trained)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.upstream
@pytest.mark.parametrize("dataset", MODELS)
def test_both_loops_give_the_same_loss_and_gradients(wilds_loop, flags_of, dataset):
    flags = flags_of(dataset, "ICON") | {"icon_self_training": "pseudo_label", "icon_ramp": 0}
    flags |= {"icon_consistency_start_epoch": 0, "icon_invariance_start_epoch": 0}
    config = resolve(flags)
    builtin = BuiltinLoop().learner(config, datasets := Datasets(config))
    config = wilds_loop.configure(flags | {"loop": "wilds"})
    namespace = wilds_loop.hooks.namespace_of(config)
    namespace.device, namespace.use_data_parallel = builtin.device, False
    plugin = wilds_loop.hooks.build_icon(config, namespace, datasets.subsets(config)).learner
    plugin.network.load_state_dict(builtin.network.state_dict())

    results = []
    for learner in (builtin, plugin):
        learner.start_epoch(0)
        batches = next(iter(learner.source_loader)), next(iter(learner.target_loader))
        learner.network.train()
        loss = learner.step(*batches)
        loss.total.backward()
        named = learner.network.named_parameters()
        results.append((loss.terms, {key: x.grad for key, x in named if x.grad is not None}))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.upstream
@pytest.mark.slow
@pytest.mark.parametrize("dataset", MODELS)
def test_a_teacher_of_either_loop_teaches_in_the_other(cli, wilds_dir, miniature, dataset):
    loops = {"wilds": ["--wilds_dir", wilds_dir], "builtin": ["--loop builtin"]}
    common = (
        "train -d",
        dataset,
        "--root_dir",
        miniature(dataset),
        QUICK,
        MODELS[dataset],
        "--frac 0.25 --evaluate_all_splits False",
    )
    for teacher, student in [("wilds", "builtin"), ("builtin", "wilds")]:
        cli(*common, loops[teacher], "--algorithm ERM --log_dir", teacher).ok()
        taught = "--icon_self_training noisy_student --lr 0 --teacher_model_path", teacher
        cli(*common, loops[student], *taught, "--algorithm ICON --overwrite").ok()
        learnt, given = checkpoint()["algorithm"], checkpoint(teacher)["algorithm"]
        assert learnt.keys() == given.keys()
        assert all(torch.equal(learnt[key], given[key]) for key in given if key.endswith("weight"))


@pytest.mark.usefixtures("small_models", "cli")
@pytest.mark.parametrize("hidden_layer", [False, True])
def test_distilberts_hidden_layer_comes_and_goes_with_the_file(tmp_path, hidden_layer):
    (saved, classifier), (loaded, new) = (
        build_backbone(DISTILBERT, ONE_LAYER, 3) for _ in range(2)
    )
    saved.set_hidden_layer(hidden_layer)
    loaded.set_hidden_layer(not hidden_layer)
    torch.save({"algorithm": export_weights(DISTILBERT, saved, classifier)}, tmp_path / "a.pth")
    load_weights(tmp_path / "a.pth", DISTILBERT, loaded, new)
    tokens = torch.tensor([[[14, 1], [2, 1], [15, 1], [0, 0]]])
    assert torch.equal(new(loaded.eval()(tokens)), classifier(saved.eval()(tokens)))


@pytest.mark.usefixtures("small_models", "cli")
@pytest.mark.parametrize("prefix", ["", "distilbert.", "model.0.", "model.featurizer."])
def test_distilberts_encoder_loads_under_each_of_its_names(tmp_path, prefix):
    backbone, classifier = build_backbone(DISTILBERT, ONE_LAYER, 3)
    weights = {key: x + 1 for key, x in backbone.distilbert.state_dict(prefix=prefix).items()}
    if prefix == "distilbert.":
        weights["vocab_projector.bias"] = torch.ones(5)
    torch.save(weights, tmp_path / "encoder.bin")
    load_weights(tmp_path / "encoder.bin", DISTILBERT, backbone, classifier)
    key = "embeddings.LayerNorm.bias"
    assert torch.equal(backbone.distilbert.state_dict()[key], weights[prefix + key])


def test_padding_does_not_change_a_texts_features():
    backbone = build_backbone(DISTILBERT, ONE_LAYER, 3)[0].eval()
    short = [[101, 1], [2204, 1], [102, 1], [0, 0], [0, 0]]
    together = backbone(torch.tensor([short, [[101, 1], *[[2919, 1]] * 3, [102, 1]]]))
    torch.testing.assert_close(backbone(torch.tensor([short]))[0], together[0], atol=1e-4, rtol=0)


def test_a_detector_from_an_old_torchvision_loads(tmp_path):
    kwargs = {"pretrained_model": False, "pretrained_backbone": False}
    detector, classifier = build_backbone("fasterrcnn", kwargs, 2)
    old = {
        key.replace("conv.0.0.", "conv.")
        .replace(".0.weight", ".weight")
        .replace(".0.bias", ".bias")
        if "fpn" in key or "rpn" in key
        else key: value + 1
        for key, value in export_weights("fasterrcnn", detector, classifier).items()
    }
    torch.save({"algorithm": old}, tmp_path / "old.pth")
    load_weights(tmp_path / "old.pth", "fasterrcnn", detector, classifier)
    assert torch.equal(detector.rpn.head.conv[0][0].bias, old["model.rpn.head.conv.bias"])
    assert torch.equal(classifier.bias, old["model.roi_heads.box_predictor.cls_score.bias"])
    inner = detector.backbone.fpn.inner_blocks[3][0]
    assert torch.equal(inner.bias, old["model.backbone.fpn.inner_blocks.3.bias"])


def test_an_unknown_models_classifier_is_its_one_other_layer_and_never_a_guess(tmp_path):
    backbone, classifier, path = nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 2), tmp_path / "a.pth"
    weights = backbone.state_dict(prefix="model.") | nn.Linear(4, 2).state_dict(
        prefix="model.head."
    )
    torch.save({"algorithm": weights}, path)
    load_weights(path, "theirs", backbone, classifier)
    assert torch.equal(classifier.weight, weights["model.head.weight"])
    torch.save({"algorithm": weights | nn.Linear(4, 2).state_dict(prefix="model.aux.")}, path)
    with pytest.raises(UserError, match=r"model\.aux\.weight"):
        load_weights(path, "theirs", backbone, classifier)


@pytest.mark.parametrize("exact", [False, True])
def test_a_cpu_takes_large_images_a_few_at_a_time_unless_it_trains(exact):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    backbone, images, sizes = nn.Sequential(*layers), torch.randn(5, 3, 448, 448), []
    network = Network(backbone, Heads(nn.Linear(4, 2), 2), exact=exact).eval()
    whole = backbone(images)
    backbone.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    with torch.no_grad():
        torch.testing.assert_close(network.features(images), whole)
        network.train().features(images)  # BatchNorm must see the whole batch
    assert sizes == [2, 2, 1, 5]

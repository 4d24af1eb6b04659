"""Reviews the best model of a `train` run that classifies, for its summary and its report."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from wilds_icon.adapting.result import pictured_rows
from wilds_icon.data.batches import SOURCE, TARGET
from wilds_icon.data.inputs import RawInputs
from wilds_icon.judging.reference import RidgeReference
from wilds_icon.judging.scoring import class_accuracies, score_pairs
from wilds_icon.judging.shares import check_shares
from wilds_icon.judging.verdict import Comparison, Verdict, can_judge, unjudged
from wilds_icon.method.alignment import align, sampled_rows
from wilds_icon.method.space import FeatureSpace
from wilds_icon.modalities import modality_named
from wilds_icon.modalities.images import thumbnail
from wilds_icon.models.lora import merge_adapters
from wilds_icon.outputs.evidence import confusion, gather_evidence
from wilds_icon.runs.checkpoints import read_checkpoint
from wilds_icon.runtime import processes
from wilds_icon.runtime.files import write_json
from wilds_icon.training.learner import Learner
from wilds_icon.training.passes import classify_all
from wilds_icon.wilds.models.weights import load_weights
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.checkpoints import load_heads, read_predictions
from wilds_icon.wilds.train.folder import TrainFolder

NO_CHECKPOINT = "Adapting cannot be judged without the best checkpoint. Leave --save_best on."


def review(config: TrainConfig, learner: Learner) -> dict[str, Any]:
    """Write evidence.json, and return the findings under their keys in summary.json.

    The learner must be a new one, with the weights that the run started from. The review reads a
    sample of the unlabelled data or, in a run without any, of the inputs of `test`.
    """
    folder, network, data = TrainFolder(config), learner.network, learner.data
    best, unseen = folder.checkpoint("best"), data.target or data.splits.get("test")
    if not (config.save_best and unseen):
        return _verdict_entry(Verdict("unclear", NO_CHECKPOINT, 0.0, {})) if config.verdict else {}
    learner.data = data = replace(data, target=replace(unseen, labels=None, metadata=None))
    target, rows = data.domain(TARGET), sampled_rows(np.zeros(len(unseen)))
    if config.verdict:
        comparison = _comparison(learner)
        _, plain = classify_all(learner.teacher(), target, rows, aligned=False)

    load_weights(best, config.model, merge_adapters(network.backbone), network.heads.classifier)
    features, probabilities = classify_all(network, target, rows, aligned=False)
    source_rows = pictured_rows(len(data.source))
    pictured, on_source = classify_all(network, data.source, source_rows, aligned=False)
    inputs, classes = target.inputs, [str(number) for number in range(data.task.n_outputs)]
    assert isinstance(inputs, RawInputs)

    def describe_row(row: int) -> dict[str, Any]:
        index = int(inputs.contents[rows[row]])
        return {"id": index, **_preview(inputs.decode(index))}

    def describe_source_row(row: int) -> dict[str, Any]:
        source = data.source.inputs
        assert isinstance(source, RawInputs)
        return _preview(source.decode(int(source.contents[row])))

    def write() -> None:
        labels = data.source.labels.numpy()
        evidence = gather_evidence(
            classes, labels, pictured, features, probabilities, describe_row, describe_source_row
        )
        if "test" in data.splits and (path := folder.predictions("test", "best")).exists():
            truth = data.splits["test"].labels.numpy()
            evidence |= confusion(read_predictions(path)[:, 0].numpy(), truth, len(classes))
        accuracy = {
            name: class_accuracies(read_predictions(path)[:, 0], data.splits[name].labels.numpy())
            for name in ("val", "test")
            if (path := folder.predictions(name, "best")).exists()
        }
        write_json(folder.evidence, evidence | {"class_accuracy": accuracy})

    processes.on_main(write)
    # The shares are checked on `test`: camelyon17's unlabelled data is nearly all of one class.
    test = data.splits.get("test", unseen)
    test_rows = pictured_rows(len(test))
    new, on_new = classify_all(network, test, test_rows, aligned=False)
    shares = check_shares(data.source.labels[source_rows], on_source, on_new)
    findings: dict[str, Any] = {"class_shares": shares._asdict()}
    if "cluster" in learner.icon.terms and test.labels is not None:
        findings["pairs_right"] = _pairs_right(config, learner, new, test.labels[test_rows])
    if config.verdict:
        before, after = plain.argmax(1), probabilities.argmax(1)
        verdict = unjudged(len(classes), float((before != after).float().mean()))
        if comparison is not None:
            verdict = comparison.verdict(before, after, is_frozen=False)
        findings |= _verdict_entry(verdict)
    return findings


@torch.no_grad()
def _pairs_right(
    config: TrainConfig, learner: Learner, features: Tensor, labels: Tensor
) -> dict[str, float]:
    """Score the pairs that the best checkpoint's heads would make of labelled samples."""
    network = learner.network
    load_heads(network, read_checkpoint(TrainFolder(config).checkpoint("best"))["icon"])
    aligned = network.aligner(features.to(network.device))
    clusters, size = network.heads.cluster_head(aligned).cpu(), config.unlabeled_batch_size or 2
    return score_pairs(learner.icon, aligned.cpu(), clusters, labels, size)


def _verdict_entry(verdict: Verdict) -> dict[str, Any]:
    return {"verdict": verdict._asdict() | {"model": "adapted"}}


def _preview(raw: Any) -> dict[str, str]:
    """Show one of a data set's raw inputs, if it is an image or a text."""
    if isinstance(raw, Tensor) and raw.dim() == 3 and len(raw) in (1, 3):
        raw = to_pil_image(raw)
    if isinstance(raw, Image.Image):
        return thumbnail(raw.convert("RGB"))
    return modality_named("text").preview(raw if isinstance(raw, str) else "")


def _comparison(learner: Learner) -> Comparison | None:
    """Fit the reference to the features of a learner that has not been trained yet."""
    data, count = learner.data, learner.data.task.n_outputs
    source, rows = learner.sampled_features(SOURCE, np.arange(len(data.source)))
    target, _ = learner.sampled_features(TARGET, np.arange(len(data.domain(TARGET))))
    if not can_judge(len(source), len(target), count):
        return None
    labels = data.source.labels[rows]
    aligned = align(source[None], labels, target[None])(target[None])
    return Comparison(RidgeReference(FeatureSpace.of(source[None], labels, aligned, count)))

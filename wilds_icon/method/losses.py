"""The losses that read single samples: self-training and Tsallis entropy."""

import torch
from torch import Tensor
from torch.nn import functional

from wilds_icon.method.task import Task


def thresholded_self_training(
    task: Task, teacher: Tensor, student: Tensor, threshold: float
) -> Tensor:
    """The loss of `student` against the confident predictions of `teacher`, over the whole batch.

    Both are (batch, outputs). In FixMatch they are the weak and the strong view; in Pseudo-Label
    they are one and the same.
    """
    teacher = teacher.detach()
    confident = task.confidence(teacher) >= threshold
    return (task.loss(student, task.predict(teacher)) * confident).mean()


def cluster_fixmatch(weak_logits: Tensor, strong_logits: Tensor, threshold: float) -> Tensor:
    """FixMatch on a cluster head, whose logits (batch, clusters) are classes in any task."""
    confidence, clusters = weak_logits.detach().softmax(1).max(1)
    losses = functional.cross_entropy(strong_logits, clusters, reduction="none")
    return (losses * (confidence >= threshold)).mean()


def tsallis_entropy(logits: Tensor, temperature: float, q: float) -> Tensor:
    """Tsallis entropy of logits (batch, classes), balanced over classes and summed over samples.

    Samples that are already certain weigh more, as in Cycle Self-Training (Liu et al., 2021).
    """
    probabilities = (logits.float() / temperature).softmax(1)
    shannon = -(probabilities * torch.log(probabilities + 1e-5)).sum(1).detach()
    weights = 1 + torch.exp(-shannon)
    weights = weights / weights.mean()
    # The floor keeps a class that no sample predicts from dividing 0 by 0.
    class_mass = (weights @ probabilities).clamp_min(1e-12)
    certainty = weights * (probabilities**q / class_mass).sum(1)
    return (1 / class_mass.mean() - certainty).sum() / (q - 1)

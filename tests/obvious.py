"""The objective written out slowly, one sample or one pair at a time, in float64."""

import math
from collections import Counter

import torch


def softmax(logits):
    exponents = (logits - logits.max()).exp()
    return exponents / exponents.sum()


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def label_pairs(labels):
    return [[1 if a == b else -1 for b in labels] for a in labels]


def rank_pairs(features, k):
    tops = [set(sorted(range(len(row)), key=lambda i: -row[i])[:k]) for row in features.tolist()]
    return label_pairs(tops)


def pair_loss(weak, strong, pairs):
    total = 0 * weak.sum()
    for i, row in enumerate(pairs):
        for j, label in enumerate(row):
            agreement = (softmax(weak[i]) * softmax(strong[j])).sum()
            if label == 1:
                total = total - (agreement + 1e-7).log()
            elif label == -1:
                total = total - (1 - agreement + 1e-7).log()
    return total / len(pairs) ** 2


def confident_pairs(similarity, earlier, config):
    """`similarity` is a list of rows, and `earlier` the other values in the pool."""
    pool = sorted(earlier + [value for row in similarity for value in row])
    high = pool[-max(math.floor(len(pool) * config.same_ratio), 1)]
    low = pool[min(math.floor(len(pool) * config.different_ratio), len(pool) - 1)]
    if config.same_bound is not None:
        high = max(high, config.same_bound)
    if config.different_bound is not None:
        low = min(low, config.different_bound)

    def label(value):
        same, different = value >= high, value <= low
        return 0 if same == different else 1 if same else -1

    return [[label(value) for value in row] for row in similarity]


def cross_entropy(logits, label):
    return -softmax(logits)[label].log()


def fixmatch(teacher, student, threshold):
    return mean(
        cross_entropy(own, guess.argmax()) * (softmax(guess).max() >= threshold)
        for guess, own in zip(teacher.detach(), student, strict=True)
    )


def tsallis(logits, temperature, q):
    p = [softmax(row / temperature) for row in logits]
    w = [1 + math.exp((row * (row + 1e-5).log()).sum().item()) for row in p]
    w = [weight / mean(w) for weight in w]
    m = sum(weight * row for weight, row in zip(w, p, strict=True))
    return sum(
        (1 / m.mean() - weight * (row**q / m).sum()) / (q - 1)
        for weight, row in zip(w, p, strict=True)
    )


def halves(cluster_logits, labels, memory):
    """`memory` holds (label, cluster), this batch included."""

    def typicality(i):
        counts = Counter(cluster for label, cluster in memory if label == labels[i])
        dominant = min(counts, key=lambda cluster: (-counts[cluster], cluster))
        return softmax(cluster_logits[i])[dominant].item()

    order = sorted(range(len(labels)), key=typicality)
    return order[: len(order) // 2], order[len(order) // 2 :]


def contrast(anchors, labels, negatives):
    vectors = [vector / vector.norm() for vector in [*anchors, *negatives]]
    losses = []
    for i, label in enumerate(labels):
        scores = {j: (vectors[i] @ other / 0.07).exp() for j, other in enumerate(vectors) if j != i}
        positives = [j for j, other in enumerate(labels) if other == label and j != i]
        losses.append(mean(-(scores[j] / sum(scores.values())).log() for j in positives))
    return mean(losses)


def neighbours(features, weak, strong, count):
    """With all of T in one batch."""

    def nearest(i):
        others = [j for j in range(len(features)) if j != i]
        return sorted(others, key=lambda j: -features[i] @ features[j] / features[j].norm())[:count]

    return mean(
        (1 - softmax(strong[i]) @ softmax(weak[j]).detach()) * (i in nearest(j))
        for i in range(len(features))
        for j in nearest(i)
    )


def terms(config, heads, source, target, epoch=0):
    """Every term on a first batch, with `confident_pairs` in mode `rank`."""
    f, g, e = heads.classifier, heads.cluster_head, heads.eqinv_head
    labels = source.labels.tolist()
    same_label, same_rank = label_pairs(labels), rank_pairs(target.weak, config.topk)

    def pair(head, domains, pairs, detached=False):
        weak = torch.cat([domain.weak for domain in domains])
        strong = torch.cat([domain.strong for domain in domains])
        if detached:
            weak, strong = weak.detach(), strong.detach()
        return pair_loss(head(weak), head(strong), pairs)

    if config.self_training == "noisy_student":
        self_training = mean(map(cross_entropy, f(target.strong), target.labels))
    else:
        teacher = target.weak if config.self_training == "fixmatch" else target.strong
        self_training = fixmatch(f(teacher), f(target.strong), config.threshold)

    eqinv_domains = [target] if config.eqinv_cluster_on == "target" else [source, target]
    eqinv_pairs = rank_pairs(torch.cat([domain.weak for domain in eqinv_domains]), config.topk)
    memory = list(zip(labels, e(source.weak).argmax(1).tolist(), strict=True))
    low, high = (
        contrast(
            [*source.weak[rows], *source.strong[rows]],
            [labels[row] for row in rows] * 2,
            [*target.weak, *target.strong],
        )
        for rows in halves(e(source.weak), labels, memory)
    )
    start = config.cluster_backbone_epoch
    return {
        "source": mean(map(cross_entropy, f(getattr(source, config.source_view)), labels)),
        "self_training": self_training,
        "cluster": pair(g, [target], same_rank, detached=start is None or epoch < start),
        "consistency": pair(f, [target], same_rank, detached=config.consistency_detached),
        "invariance": (pair(f, [source], same_label) - pair(f, [target], same_rank)) ** 2 / 2,
        "cluster_source": pair(g, [source], same_label, detached=True),
        "cluster_self_training": fixmatch(g(target.weak), g(target.strong), config.threshold),
        "entropy": tsallis(f(target.weak), config.entropy_temperature, config.entropy_q),
        "eqinv_cluster": pair(e, eqinv_domains, eqinv_pairs, detached=True),
        "eqinv_contrast": low + high,
        "eqinv_variance": (low - high) ** 2,
        "neighbours": neighbours(target.weak, f(target.weak), f(target.strong), count=1),
    }


def regression_label_pairs(labels):
    return [[1 if abs(a - b) < 0.25 else -1 for b in labels] for a in labels]


def regression_pair_loss(weak, strong, pairs):
    total = 0 * (weak.sum() + strong.sum())
    for i, row in enumerate(pairs):
        for j, label in enumerate(row):
            gap = weak[i, 0] - strong[j, 0]
            if label == 1 and abs(gap) >= 0.1:
                total = total + gap**2
            elif label == -1 and abs(gap) <= 0.25:
                total = total - gap**2
    return total / len(pairs) ** 2


def multitask_label_pairs(labels):
    def disagree(first, second):
        shared = [(a, b) for a, b in zip(first, second, strict=True) if not math.isnan(a + b)]
        return any(a != b for a, b in shared)

    return [[-1 if disagree(a, b) else 1 for b in labels] for a in labels]


def multitask_pair_loss(weak, strong, pairs):
    losses = []
    for i, row in enumerate(pairs):
        for j, label in enumerate(row):
            cosine = weak[i] @ strong[j] / (weak[i].norm() * strong[j].norm())
            if label:
                losses.append(1 - cosine if label == 1 else cosine.clamp_min(0))
    return 0 * (weak.sum() + strong.sum()) + mean(losses or [0])


def multitask_loss(logits, labels):
    chances = zip(logits.sigmoid().flatten(), labels.flatten(), strict=True)
    return mean([-(p if y else 1 - p).log() for p, y in chances if not y.isnan()] or [0])

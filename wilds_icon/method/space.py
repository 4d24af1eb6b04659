"""A few thousand samples of S and T in one space, and the graph of T's nearest neighbours."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from wilds_icon.method.alignment import FLOOR

DIRECTIONS = 256
NEAREST, SPREAD, SPREADING_STEPS = 10, 0.8, 20
OVERLAP_ROWS, OVERLAP_NEAREST = 1000, 5


@dataclass(frozen=True)
class FeatureSpace:
    """`source` and `target` are (rows, width). `jitter` is how augmentation moved each row of T.

    `known_overlap` takes the place of the `overlap` that these rows have.
    """

    source: Tensor
    labels: Tensor
    target: Tensor
    jitter: Tensor
    n_classes: int
    known_overlap: float | None = None

    @classmethod
    def of(cls, source: Tensor, labels: Tensor, target: Tensor, n_classes: int) -> "FeatureSpace":
        """Standardise S's features and T's aligned ones, which are (views, rows, width).

        Of wide features, such as a backbone's, only the main directions count, and no length.
        """
        mean, spread = target[0].mean(0), (target[0].var(0) + FLOOR).sqrt()
        parts = [(x - mean) / spread for x in (source[0], target[0], target[-1])]
        if source.shape[2] > DIRECTIONS:
            parts = [functional.normalize(x, dim=1) for x in parts]
            both = torch.cat(parts[:2])
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                axes = torch.svd_lowrank(both, min(DIRECTIONS, len(both)), niter=2)[2]
            parts = [x @ axes for x in parts]
        jitter = parts[2] - parts[1]
        return cls(parts[0], labels, parts[1], jitter - jitter.mean(0), n_classes)

    @cached_property
    def counts(self) -> Tensor:
        return self.labels.bincount(minlength=self.n_classes).float()

    @cached_property
    def means(self) -> Tensor:
        """The mean of each of S's classes."""
        sums = self.source.new_zeros(self.n_classes, self.source.shape[1])
        return sums.index_add_(0, self.labels, self.source) / self.counts.clamp_min(1)[:, None]

    @cached_property
    def overlap(self) -> float:
        """How T mingles with S: 1 if a sample's nearest are as often S's as T's, 0 if never."""
        if self.known_overlap is not None:
            return self.known_overlap
        count = min(len(self.source), len(self.target), OVERLAP_ROWS)
        generator = torch.Generator().manual_seed(0)
        target, source = (
            x[torch.randperm(len(x), generator=generator)[:count]]
            for x in (self.target, self.source)
        )
        nearest = _nearest(target, torch.cat([target, source]), OVERLAP_NEAREST)
        return min(1.0, 2 * float((nearest >= count).float().mean()))

    @cached_property
    def source_worth(self) -> float:
        """How many labelled samples of T it takes to place a class's mean as well as S does.

        That is many where classes are diffuse or the shift is small, and few where it is large.
        """
        shares = self.counts / len(self.labels)
        between = shares @ (self.means - shares @ self.means).square().sum(1)
        within = (self.source - self.means[self.labels]).square().sum(1).mean()
        return max(float(within / (between.clamp_min(1e-9) * (1.05 - self.overlap))), 0.5)

    @cached_property
    def graph(self) -> Tensor:
        """T's symmetrically normalised adjacency, as a sparse matrix."""
        size = len(self.target)
        count = min(NEAREST, max(size // (2 * self.n_classes), 1))
        ends = _nearest(self.target, self.target, count).flatten()
        starts = torch.arange(size).repeat_interleave(count)
        edges = torch.stack([torch.cat([starts, ends]), torch.cat([ends, starts])])
        weights = edges[0].bincount().float().rsqrt()[edges].prod(0)
        with torch.sparse.check_sparse_tensor_invariants(False):
            return torch.sparse_coo_tensor(edges, weights, (size, size)).coalesce()

    def spread(self, values: Tensor) -> Tensor:
        """Mix each row of `values`, (T's rows, any), with those of its neighbours, and theirs."""
        padded = mixed = torch.cat([values, values.new_ones(len(values), 1)], dim=1)
        for _ in range(SPREADING_STEPS):
            mixed = SPREAD * (self.graph @ mixed) + (1 - SPREAD) * padded
        return mixed[:, :-1] / mixed[:, -1:]


def _nearest(points: Tensor, among: Tensor, count: int) -> Tensor:
    """Find each point's nearest others. `among` begins with the points themselves."""
    distances = torch.cdist(points, among).fill_diagonal_(torch.inf)
    return distances.topk(count, largest=False).indices

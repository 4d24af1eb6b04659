"""The three linear heads that read the features."""

from torch import nn


class Heads(nn.Module):
    """The classifier, the cluster head, and a second cluster head that only EqInv reads."""

    def __init__(self, classifier: nn.Linear, n_clusters: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.classifier = classifier
        self.cluster_head = nn.Linear(classifier.in_features, n_clusters)
        self.eqinv_head = nn.Linear(classifier.in_features, n_clusters)

"""A graph isomorphism network with a virtual node, for molecules in OGB's encoding.

The attributes have WILDS' names, so that weights pass between the two loops.
"""

from typing import Any

from ogb.graphproppred.mol_encoder import AtomEncoder, BondEncoder
from torch import Tensor, nn
from torch_geometric.nn import GINEConv, global_add_pool, global_mean_pool


def _widen_and_narrow(width: int) -> list[nn.Module]:
    wide = 2 * width
    return [nn.Linear(width, wide), nn.BatchNorm1d(wide), nn.ReLU(), nn.Linear(wide, width)]


class _Convolution(GINEConv):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Identity(), train_eps=True)
        self.mlp = nn.Sequential(*_widen_and_narrow(width))
        self.bond_encoder = BondEncoder(width)

    def forward(self, atoms: Tensor, bonds: Tensor, bond_features: Tensor) -> Tensor:
        return self.mlp(super().forward(atoms, bonds, self.bond_encoder(bond_features)))


class _Atoms(nn.Module):
    """Computes each atom's features. A molecule's virtual node is linked to all its atoms."""

    def __init__(self, depth: int, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.atom_encoder = AtomEncoder(width)
        self.virtualnode_embedding = nn.Embedding(1, width)
        nn.init.zeros_(self.virtualnode_embedding.weight)
        self.convs = nn.ModuleList(_Convolution(width) for _ in range(depth))
        self.batch_norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(depth))
        self.mlp_virtualnode_list = nn.ModuleList(
            nn.Sequential(*_widen_and_narrow(width), nn.BatchNorm1d(width), nn.ReLU())
            for _ in range(depth - 1)
        )

    def forward(self, graphs: Any, count: int) -> Tensor:
        atoms, virtual = self.atom_encoder(graphs.x), self.virtualnode_embedding.weight
        virtual = virtual.expand(count, -1)
        for layer, (convolve, norm) in enumerate(zip(self.convs, self.batch_norms, strict=True)):
            inputs = atoms + virtual.index_select(0, graphs.batch)
            atoms = norm(convolve(inputs, graphs.edge_index, graphs.edge_attr))
            if layer < len(self.mlp_virtualnode_list):
                atoms = self.dropout(atoms.relu())
                pooled = virtual + global_add_pool(inputs, graphs.batch, count)
                virtual = self.dropout(self.mlp_virtualnode_list[layer](pooled))
        return self.dropout(atoms)


class VirtualNodeGIN(nn.Module):
    def __init__(self, num_layers: int = 5, emb_dim: int = 300, dropout: float = 0.5) -> None:
        super().__init__()
        self.gnn_node = _Atoms(num_layers, emb_dim, dropout)
        self.graph_pred_linear = nn.Linear(emb_dim, 1)

    def forward(self, graphs: Any) -> Tensor:
        count = int(graphs.batch[-1]) + 1  # reading it waits for the GPU, so that happens once
        atoms = self.gnn_node(graphs, count)
        return self.graph_pred_linear(global_mean_pool(atoms, graphs.batch, count))

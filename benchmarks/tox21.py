"""ERM, Noisy Student and ICON on real molecules: Tox21's twelve assays, split by scaffold.

    pip install rdkit && python benchmarks/tox21.py tox21.csv.gz LOG_DIR

The table is MoleculeNet's: a `smiles` column, and 0, 1 or nothing for each assay. It stands in for
ogb-molpcba and takes that recipe, with a narrower network and smaller batches. T is the molecules
of `test` without their labels, and `val` selects the epoch. Finished runs are kept.
"""

import argparse
import json
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from wilds_icon.cli.main import main
from wilds_icon.wilds.data import datasets

# isort: split
from ogb.utils import smiles2graph
from rdkit import Chem, RDLogger
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
from sklearn.metrics import average_precision_score, roc_auc_score
from torch_geometric.data import Data
from wilds.datasets.unlabeled.wilds_unlabeled_dataset import WILDSUnlabeledDataset
from wilds.datasets.wilds_dataset import WILDSDataset

TEACHER_EPOCHS, STUDENT_EPOCHS = 30, 15
COMMON = (
    "train --loop builtin --dataset ogb-molpcba --resume --model_kwargs emb_dim=128 "
    "--batch_size 64 --gradient_accumulation_steps 1 --loader_kwargs num_workers=0"
)
STUDENT = (
    f"--n_epochs {STUDENT_EPOCHS} --unlabeled_batch_size 64 --unlabeled_loader_kwargs num_workers=0"
)
TEST, TEST_UNLABELED = 2, 12


@cache
def molecules(path: str) -> tuple[list[Data], torch.Tensor, torch.Tensor, np.ndarray]:
    """Graphs, labels, scaffolds and splits. The commonest scaffolds are S, and the rarest T."""
    RDLogger.DisableLog("rdApp.*")
    table = pd.read_csv(path).drop(columns="mol_id").drop_duplicates("smiles")
    table = table[[Chem.MolFromSmiles(text) is not None for text in table["smiles"]]]
    scaffolds, _ = pd.factorize(table["smiles"].map(MurckoScaffoldSmiles))
    sizes = np.bincount(scaffolds)
    order = np.lexsort((np.random.RandomState(0).permutation(len(sizes)), -sizes))
    split_of = np.empty_like(sizes)
    split_of[order] = np.digitize(sizes[order].cumsum() / len(table), [0.8, 0.9])
    keys = {"x": "node_feat", "edge_index": "edge_index", "edge_attr": "edge_feat"}
    graphs = [
        Data(**{ours: torch.tensor(graph[ogbs]) for ours, ogbs in keys.items()})
        for graph in map(smiles2graph, table.pop("smiles"))
    ]
    labels = torch.tensor(table.to_numpy(), dtype=torch.float32)
    return graphs, labels, torch.tensor(scaffolds), split_of[scaffolds]


class Tox21(WILDSDataset):
    _dataset_name, _split_scheme, _data_dir = "ogb-molpcba", "scaffold", "."
    _n_classes, _y_size = 2, 12

    def __init__(self, root_dir: str, **_: Any) -> None:
        self._graphs, self._y_array, self._metadata_array, self._split_array = molecules(root_dir)
        self._metadata_fields = ["scaffold"]
        super().__init__(root_dir, False, self._split_scheme)

    def get_input(self, idx: int) -> Data:
        return self._graphs[idx]

    def eval(self, y_pred: Any, y_true: Any, metadata: Any) -> tuple[dict[str, float], str]:
        known = ~y_true.isnan()
        assays = [(y_true[rows, i], y_pred[rows, i]) for i, rows in enumerate(known.T)]
        scorers = {"ap": average_precision_score, "roc_auc": roc_auc_score}
        return {name: np.mean([f(*assay) for assay in assays]) for name, f in scorers.items()}, ""


class Tox21Unlabeled(WILDSUnlabeledDataset):
    _dataset_name, _split_scheme, _data_dir = "ogb-molpcba_unlabeled", "scaffold", "."
    _split_dict: ClassVar = {"test_unlabeled": TEST_UNLABELED}
    _split_names: ClassVar = {"test_unlabeled": "Unlabeled Test"}

    def __init__(self, root_dir: str, **_: Any) -> None:
        self._graphs, _, self._metadata_array, splits = molecules(root_dir)
        self._split_array = np.where(splits == TEST, TEST_UNLABELED, datasets.NO_SPLIT)
        self._metadata_fields = ["scaffold"]
        super().__init__(root_dir, False, self._split_scheme)

    def get_input(self, idx: int) -> Data:
        return self._graphs[idx]


def run(table: str, folder: Path, seed: int, flags: list[str]) -> dict[str, float]:
    if not (folder / "summary.json").exists():
        where = ["--root_dir", table, "--log_dir", str(folder), "--seed", str(seed)]
        if main([*COMMON.split(), *where, *flags]):
            raise SystemExit(f"The run in {folder} failed.")
    return json.loads((folder / "summary.json").read_text())["metrics"]["test"]


def compare(table: str, log_dir: Path, seeds: list[int]) -> pd.DataFrame:
    """ERM takes as many steps as a teacher and its student together."""
    datasets.EMBEDDED["ogb-molpcba"] = Tox21, Tox21Unlabeled
    rows = []
    for seed in seeds:
        teacher = str(log_dir / f"teacher_{seed}" / f"ogb-molpcba_seed:{seed}_epoch:best_model.pth")
        taught = [*STUDENT.split(), "--teacher_model_path", teacher]
        taught += ["--pretrained_model_path", teacher]
        runs = {
            "teacher": f"--algorithm ERM --n_epochs {TEACHER_EPOCHS}".split(),
            "ERM": f"--algorithm ERM --n_epochs {TEACHER_EPOCHS + STUDENT_EPOCHS}".split(),
            "NoisyStudent": ["--algorithm", "NoisyStudent", *taught],
            "ICON": ["--algorithm", "ICON", *taught],
        }
        for name, flags in runs.items():
            rows.append({"run": name, **run(table, log_dir / f"{name}_{seed}", seed, flags)})
    return 100 * pd.DataFrame(rows).groupby("run", sort=False).agg(["mean", "std"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("log_dir", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    print(compare(**vars(parser.parse_args())).round(1))

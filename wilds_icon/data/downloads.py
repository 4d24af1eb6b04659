"""Data is downloaded only when asked for, and a failure says how to place it by hand."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from wilds.datasets.wilds_dataset import WILDSDataset

from wilds_icon.errors import UserError

# The folders that OGB may keep the labelled and the unlabelled molecules in.
OGB_FOLDERS = (("ogbg_molpcba_pyg", "ogbg_molpcba"), ("molpcba_unlabeled",))
_download = WILDSDataset.download_dataset


@contextmanager
def explained_downloads(name: str, unlabeled: bool, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Holds while a data set is opened with these arguments."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(WILDSDataset, "download_dataset", _download_or_explain))
        if name == "ogb-molpcba":
            _check_molecules(Path(kwargs["root_dir"]), OGB_FOLDERS[unlabeled], kwargs["download"])
            # It would ask on standard input, which a job has not got.
            stack.enter_context(patch("ogb.graphproppred.dataset_pyg.decide_download", bool))
        yield


def _check_molecules(root: Path, names: tuple[str, ...], download: bool) -> None:
    """OGB downloads unasked, and offers to delete a folder that lacks its RELEASE file."""
    folders = [root.resolve() / name for name in names]
    folder = next(filter(Path.exists, folders), folders[-1])
    if not folder.exists() and not download:
        raise UserError(
            f"ogb-molpcba is not in {folder}. Point --root_dir at its parent, or add --download."
        )
    if folder.exists() and not (folder / "RELEASE_v1.txt").exists():
        raise UserError(
            f"{folder} has no RELEASE_v1.txt, so it is incomplete or out of date. Move it away, "
            f"and add --download."
        )


def _download_or_explain(dataset: Any, data_dir: str, download: bool) -> None:
    """Stands in for WILDS' download, which carries on after it has failed."""
    folder = Path(data_dir).resolve()
    release = dataset.versions_dict[dataset.version]
    url, size = release["download_url"], release["compressed_size"]
    if url is None:
        raise UserError(f"{dataset.dataset_name} is not in {folder}. Place it there by hand.")
    if download:
        _download(dataset, data_dir, download)
        if any(folder.glob("RELEASE_v*.txt")):
            return
    problem = "could not be downloaded to" if download else "is not in"
    retry = "Try again later" if download else "Point --root_dir at its parent, add --download"
    raise UserError(
        f"{dataset.dataset_name} {problem} {folder}. {retry}, or place it by hand, since WILDS' "
        f"links are often down: fetch {url} ({(size or 0) / 1e9:.1f} GB, a .tar.gz; "
        f"https://wilds.stanford.edu/downloads lists it too) and unpack it so that "
        f"RELEASE_v{dataset.version}.txt lies directly in that folder."
    )

"""Downloads a data set when asked to, and explains how to place it by hand if that fails.

WILDS and OGB take any archive on disk for a whole one, and a folder with a RELEASE file for a whole
data set. So we download for them, and write that file only after everything else.
"""

import gzip
import importlib
import logging
import tarfile
import time
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.error import HTTPError

from filelock import SoftFileLease, Timeout
from tqdm import tqdm
from wilds.datasets.wilds_dataset import WILDSDataset

from wilds_icon.errors import UserError
from wilds_icon.runtime.overrides import patched

# The folders that OGB may keep the labelled and the unlabelled molecules in, and their sources.
OGB_FOLDERS = (("ogbg_molpcba_pyg", "ogbg_molpcba"), ("molpcba_unlabeled",))
OGB_URLS = (
    "http://snap.stanford.edu/ogb/data/graphproppred/csv_mol_download/pcba.zip",
    "http://snap.stanford.edu/ogb/data/wilds/molpcba_unlabeled.zip",
)
WILDS_ARCHIVE, OGB_ARCHIVE, LEASE = "archive.tar.gz", "archive.zip", ".download.lease"
# The seconds to wait before each further try. They start again whenever a try gets further.
PAUSES = (2, 10, 60)
SILENT_SECONDS, LEASE_SECONDS, CHUNK = 120, 60, 2**20
DAMAGE = (EOFError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile, zlib.error)
FAILURES = (OSError, HTTPException, *DAMAGE)
_exists_locally = WILDSDataset.dataset_exists_locally
logger = logging.getLogger(__name__)


@contextmanager
def explained_downloads(name: str, unlabeled: bool, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Replace WILDS' and OGB's downloads with ours while a data set is opened."""
    with ExitStack() as stack:
        stack.enter_context(patched(WILDSDataset, download_dataset=_download_or_explain))
        stack.enter_context(patched(WILDSDataset, dataset_exists_locally=_exists_or_warn))
        if name == "ogb-molpcba":
            _provide_molecules(Path(kwargs["root_dir"]), unlabeled, kwargs["download"])
            # OGB would ask on standard input, which a batch job does not have.
            ogb = importlib.import_module("ogb.graphproppred.dataset_pyg")
            stack.enter_context(patched(ogb, decide_download=bool))
        yield


def _provide_molecules(root: Path, unlabeled: bool, download: bool) -> None:
    """Make sure that the molecules are on disk before OGB looks for them.

    OGB would download them unasked, and offer to delete a folder that lacks its RELEASE file.
    """
    folders = [root.resolve() / name for name in OGB_FOLDERS[unlabeled]]
    folder, url = next(filter(Path.exists, folders), folders[-1]), OGB_URLS[unlabeled]
    release = folder / "RELEASE_v1.txt"
    if release.exists():
        return
    if folder.exists() and not _is_unfinished_download(folder):
        raise UserError(
            f"{folder} has no RELEASE_v1.txt, so it is incomplete or out of date. Move it away, "
            f"and add --download."
        )
    if not download:
        raise UserError(
            f"ogb-molpcba is not in {folder}. Point --root_dir at its parent, or add --download."
        )
    try:
        download_and_unpack(url, folder / OGB_ARCHIVE, release)
    except FAILURES as error:
        raise UserError(
            f"ogb-molpcba could not be downloaded to {folder} ({error}). Try again later, or place "
            f"it by hand: fetch {url} and unpack it so that {release.name} lies directly in that "
            f"folder."
        ) from error


def _is_unfinished_download(folder: Path) -> bool:
    """Recognise a broken download: ours leaves its archive or lease, and OGB's an empty `raw`."""
    archive = folder / OGB_ARCHIVE
    ours = any(path.exists() for path in (archive, _unfinished(archive), folder / LEASE))
    return ours or list(folder.rglob("*")) == [folder / "raw"]


def _exists_or_warn(dataset: Any, data_dir: str, version_file: str) -> bool:
    """Say whether the data is there, and warn of an archive that a broken download left."""
    exists = _exists_locally(dataset, data_dir, version_file)
    archive = Path(data_dir, WILDS_ARCHIVE)
    if exists and archive.exists():
        logger.warning(
            "%s is still there, so the data may be only partly unpacked. If so, remove %s and add "
            "--download. If not, move the archive away.",
            archive, Path(version_file).name,
        )  # fmt: skip
    return exists


def _download_or_explain(dataset: Any, data_dir: str, download: bool) -> None:
    """Download a data set or raise. This replaces WILDS' method, which goes on after a failure."""
    folder = Path(data_dir).resolve()
    version = dataset.versions_dict[dataset.version]
    url, size = version["download_url"], version["compressed_size"]
    release = folder / f"RELEASE_v{dataset.version}.txt"
    if url is None:
        raise UserError(f"{dataset.dataset_name} is not in {folder}. Place it there by hand.")
    problem = f"is not in {folder}. Point --root_dir at its parent, add --download"
    if download:
        try:
            download_and_unpack(url, folder / WILDS_ARCHIVE, release)
            return
        except FAILURES as error:
            problem = f"could not be downloaded to {folder} ({error}). Try again later"
    raise UserError(
        f"{dataset.dataset_name} {problem}, or place it by hand, since WILDS' links are often "
        f"down: fetch {url} ({(size or 0) / 1e9:.1f} GB, a .tar.gz; "
        f"https://wilds.stanford.edu/downloads lists it too) and unpack it so that "
        f"{release.name} lies directly in that folder."
    )


def download_and_unpack(url: str, archive: Path, release: Path) -> None:
    """Fetch `archive` and unpack it into its folder, going on from an earlier try.

    The file `release` appears only when all else is whole. Of several runs, one does the work.
    """
    folder = archive.parent
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lease = SoftFileLease(folder / LEASE, lease_duration=LEASE_SECONDS)
    try:
        lease.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another run that is downloading to %s.", folder)
        lease.acquire(poll_interval=1)
    try:
        if not release.exists():
            try:
                _install(url, archive, release)
            except DAMAGE as error:
                logger.warning("%s was damaged (%s). Trying once more.", archive, error)
                _install(url, archive, release)
    finally:
        lease.release()
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _unfinished(archive: Path) -> Path:
    return archive.with_name(f"{archive.name}.part")


def _install(url: str, archive: Path, release: Path) -> None:
    if not archive.exists():
        logger.info("Downloading %s to %s.", url, archive.parent)
        _fetch(url, _unfinished(archive))
        _unfinished(archive).replace(archive)
    logger.info("Unpacking %s.", archive)
    try:
        markers = _unzip(archive) if archive.suffix == ".zip" else _untar(archive)
        if not markers:
            raise EOFError("the archive has no RELEASE file")
    except DAMAGE:
        archive.write_bytes(b"")
        archive.replace(_unfinished(archive))  # the folder stays marked as an unfinished download
        raise
    for name, content in markers.items():
        release.with_name(name).write_bytes(content)
    archive.unlink()


def _fetch(url: str, path: Path) -> None:
    """Complete the file, with further tries if the transfer breaks off."""
    furthest, pauses = 0, list(PAUSES)
    while True:
        try:
            return _fetch_rest(url, path)
        except (OSError, HTTPException) as error:
            size = path.stat().st_size if path.exists() else 0
            if size > furthest:
                furthest, pauses = size, list(PAUSES)
            if not furthest or not pauses:  # the link is down
                raise
            logger.warning("The download broke off at %.2f GB (%s).", size / 1e9, error)
            time.sleep(pauses.pop(0))


def _fetch_rest(url: str, path: Path) -> None:
    """Ask for the bytes that the file lacks. A server may answer with all of them."""
    start = path.stat().st_size if path.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        response = urllib.request.urlopen(request, timeout=SILENT_SECONDS)
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # it lacks none
            return
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        start = 0
    length = response.headers.get("Content-Length")
    total = None if length is None else start + int(length)
    with (
        response,
        path.open("ab" if start else "wb") as file,
        tqdm(initial=start, total=total, unit="B", unit_scale=True, disable=None) as bar,
    ):
        while chunk := response.read1(CHUNK):
            bar.update(file.write(chunk))
        if total is not None and file.tell() < total:
            raise ConnectionError(f"the server sent {file.tell()} of {total} bytes")


def _is_release(name: PurePosixPath) -> bool:
    return len(name.parts) == 1 and name.match("RELEASE_v*.txt")


def _untar(archive: Path) -> dict[str, bytes]:
    """Unpack all but the RELEASE files, and return those."""
    markers = {}
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        for member in tar:
            name = PurePosixPath(member.name)
            if _is_release(name) and (file := tar.extractfile(member)):
                markers[name.name] = file.read()
            else:
                tar.extract(member, archive.parent, set_attrs=False)
        while stream.read(CHUNK):  # the checksum is at the very end
            pass
    return markers


def _unzip(archive: Path) -> dict[str, bytes]:
    """Do what `_untar` does for one of OGB's archives, and leave out its single top folder."""
    markers = {}
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            name = PurePosixPath(member.filename.partition("/")[2])
            if _is_release(name):
                markers[name.name] = zipped.read(member)
            elif name.parts and not member.filename.startswith("__MACOSX"):
                member.filename = f"{name}{'/' * member.is_dir()}"
                zipped.extract(member, archive.parent)
    return markers

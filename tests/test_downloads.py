"""Downloads from a server of the test's own, which breaks off as real ones do."""

import io
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from random import Random

import pytest
from wilds.datasets.wilds_dataset import WILDSDataset

from wilds_icon.errors import UserError
from wilds_icon.wilds.data import downloads

FILES = {"RELEASE_v1.0.txt": b"1", **{f"x/{n}": Random(n).randbytes(40_000) for n in range(4)}}


def packed():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in FILES.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * server.ranges
        server.starts.append(start)
        if start >= len(server.body):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        if server.lengths:
            self.send_header("Content-Length", str(len(server.body) - start))
        self.end_headers()
        self.wfile.write(server.body[start : server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Each answer ends at the next of `cuts`, while there are any."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "PAUSES", (0, 0))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(body=packed(), cuts=[], starts=[], ranges=True, lengths=True)
        server.url = f"http://127.0.0.1:{server.server_port}/data"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "toy_v1.0"


@pytest.fixture
def open_toy(server, tmp_path):
    class Toy(WILDSDataset):
        _dataset_name, _version = "toy", "1.0"

        def __init__(self, download):
            self._versions_dict = {"1.0": {"download_url": server.url, "compressed_size": 1}}
            self.initialize_data_dir(tmp_path, download)

    with downloads.explained_downloads("toy", False, {}):
        yield lambda download=True: Toy(download)


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("ranges", "starts"), [(True, [0, 50_000, 90_000]), (False, [0, 0, 0])], ids=["rest", "all"]
)
def test_a_transfer_that_breaks_off_is_tried_again(server, open_toy, folder, ranges, starts):
    server.cuts, server.ranges = [50_000, 90_000], ranges
    open_toy()
    assert contents(folder) == FILES
    assert server.starts == starts


@pytest.mark.parametrize("lengths", [True, False])
def test_a_part_is_never_taken_for_the_whole(server, open_toy, folder, lengths):
    server.cuts, server.lengths = [100_000] * 9, lengths
    with pytest.raises(UserError, match="could not be downloaded"):
        open_toy()
    with pytest.raises(UserError, match="is not in"):
        open_toy(download=False)
    server.cuts = []
    open_toy()
    assert contents(folder) == FILES


@pytest.mark.parametrize("name", ["archive.tar.gz", "archive.tar.gz.part"])
@pytest.mark.parametrize("left", ["half", "whole", "flipped", "page"])
def test_what_an_earlier_try_left_is_used_or_replaced(server, open_toy, folder, name, left):
    body = server.body
    flipped = body[:70_000] + bytes([body[70_000] ^ 1]) + body[70_001:]
    folder.mkdir()
    earlier = {"half": body[:80_000], "whole": body, "flipped": flipped, "page": b"<html>"}
    (folder / name).write_bytes(earlier[left])
    open_toy()
    assert contents(folder) == FILES


def test_unpacking_that_is_stopped_starts_again(server, open_toy, folder, monkeypatch):
    makefile = tarfile.TarFile.makefile

    def stopped(self, member, path):
        if member.name.endswith("x/2"):
            raise KeyboardInterrupt
        makefile(self, member, path)

    with monkeypatch.context() as patch:
        patch.setattr(tarfile.TarFile, "makefile", stopped)
        with pytest.raises(KeyboardInterrupt):
            open_toy()
    open_toy()
    assert contents(folder) == FILES
    assert len(server.starts) == 1


def test_of_runs_that_start_together_one_downloads(server, open_toy, folder):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(open_toy, [True] * 3))
    assert contents(folder) == FILES
    assert len(server.starts) == 1


def test_an_archive_beside_the_data_gets_a_warning(server, open_toy, folder, monkeypatch):
    open_toy()
    (folder / "archive.tar.gz").touch()
    warnings = []
    monkeypatch.setattr(downloads.logger, "warning", lambda *words: warnings.append(words))
    open_toy()
    assert "partly unpacked" in warnings[0][0]


@pytest.mark.parametrize("name", ["ogbg_molpcba", "molpcba_unlabeled"])
def test_the_molecules_are_downloaded_after_a_failure(server, tmp_path, monkeypatch, name):
    files, buffer = {"RELEASE_v1.txt": b"1", "raw/data.npz": FILES["x/0"]}, io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for inner, content in {"": b"", "raw/": b"", **files}.items():
            zipped.writestr(f"pcba/{inner}", content)
    server.body, server.cuts = buffer.getvalue(), [9000] * 9
    monkeypatch.setattr(downloads, "OGB_URLS", [server.url] * 2)
    (tmp_path / name / "raw").mkdir(parents=True)  # as OGB's own download leaves it
    arguments = "ogb-molpcba", "unlabeled" in name, {"root_dir": tmp_path, "download": True}
    with (
        pytest.raises(UserError, match="could not be downloaded"),
        downloads.explained_downloads(*arguments),
    ):
        pass
    server.cuts = []
    with downloads.explained_downloads(*arguments):
        assert contents(tmp_path / name) == files

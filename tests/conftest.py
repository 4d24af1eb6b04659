import gc
import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings
from mini_wilds import write_miniature
from own_files import (
    WORDS,
    contents,
    measurements,
    reviews,
    write_distilbert,
    write_domain,
    write_table,
    write_text_model,
)
from simulated_cuda import simulated_cuda

from wilds_icon.cli.main import main
from wilds_icon.wilds.plugin.checkout import find_checkout

REPO = Path(__file__).parent.parent
WILDS_DIR = os.environ.get("WILDS_DIR")

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core, and so have its children
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    torch.set_num_threads(1)

# pytest's workers inherit these. With them, glibc keeps freed memory for the next tensor.
for name, size in {"TOP_PAD": 2**28, "MMAP_THRESHOLD": 2**30, "TRIM_THRESHOLD": 2**31}.items():
    os.environ.setdefault(f"MALLOC_{name}_", str(size))
# Each full collection walks the million objects that torch and transformers have imported.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("upstream") and not WILDS_DIR:
        pytest.skip("needs a WILDS checkout: set WILDS_DIR")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def hidden_checkout():
    """Only a test that asks for the checkout gets the WILDS loop.

    The variable stays until now, so that pytest's workers inherit it.
    """
    os.environ.pop("WILDS_DIR", None)


@pytest.fixture(autouse=True)
def threads():
    """Results depend on their number, which a test or UMAP may change."""
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.fixture(scope="session")
def wilds_dir():
    return Path(WILDS_DIR).resolve()


@pytest.fixture(params=["builtin", pytest.param("wilds", marks=pytest.mark.upstream)])
def loop(request):
    """The flags that choose each loop in turn."""
    if request.param == "builtin":
        return ["--loop", "builtin"]
    return ["--wilds_dir", request.getfixturevalue("wilds_dir")]


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """Hugging Face's hub is out of reach, and nothing of it is cached."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "no_cache"))


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, offline):
    """The test runs offline on a simulated GPU, and again on a real one if there is one."""
    with simulated_cuda() if request.param == "simulated" else nullcontext():
        yield


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """Writes a data set's miniature on first use, and returns the folder for --root_dir."""
    root, written = tmp_path_factory.mktemp("miniatures"), set()

    def write(name):
        if name not in written:
            write_miniature(root, name)
            written.add(name)
        return root

    return write


@pytest.fixture
def own_miniature(miniature, tmp_path):
    """Copies a miniature's folders, for a test that changes them, and returns the new root."""

    def copy(name):
        for folder in miniature(name).glob(f"{name}*"):
            shutil.copytree(folder, tmp_path / "data" / folder.name)
        return tmp_path / "data"

    return copy


@pytest.fixture
def small_models(tmp_path, monkeypatch):
    """WILDS' DistilBERT and its detector are replaced by tiny ones with random weights."""
    from small import small_detector

    monkeypatch.setattr("wilds_icon.wilds.models.backbones.faster_rcnn", small_detector)
    write_distilbert(tmp_path, vocab_size=32, dim=16, hidden_dim=16, n_layers=1, n_heads=2)


def launch_in_this_process(patch):
    """Spare each of a sweep's runs the imports. Returns the list of their names so far."""
    from wilds_icon.wilds import sweep

    launched = []

    def in_turn(jobs):
        launched.extend(job.name for job in jobs)
        return {job.name: "failed" for job in jobs if main(job.command[len(sweep.TRAIN) - 1 :])}

    patch.setattr(sweep, "in_turn", in_turn)
    return launched


@pytest.fixture
def launched(monkeypatch):
    return launch_in_this_process(monkeypatch)


@pytest.fixture
def linear_umap(monkeypatch):
    """UMAP takes half a minute to compile. Returns the rows of each fit and each placing."""
    calls = []

    class Reducer:
        def __init__(self, features):
            calls.append(("fit", len(features)))
            self.embedding_ = features[:, :8].numpy()

        def transform(self, features):
            calls.append(("place", len(features)))
            return features[:, :8]

    monkeypatch.setattr("wilds_icon.training.embedding.Embedder._fit", lambda _, x: Reducer(x))
    return calls


@pytest.fixture
def wilds_loop(wilds_dir):
    find_checkout(str(wilds_dir)).activate()
    from wilds_icon.wilds.plugin.loop import WildsLoop

    return WildsLoop()


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.err
        return self

    def refused(self, *words):
        """Assert one message with these words, status 2 and no traceback."""
        assert self.status == 2, self.err
        assert "Traceback" not in self.err
        (message,) = [line for line in self.err.splitlines() if "wilds-icon: error:" in line]
        for word in words:
            assert str(word) in message
        return self

    def json(self):
        return json.loads(self.ok().out)


def words_of(arguments):
    """Strings are split at spaces; paths and numbers stay whole."""
    for argument in arguments:
        if isinstance(argument, list):
            yield from words_of(argument)
        else:
            yield from argument.split() if isinstance(argument, str) else [str(argument)]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs `wilds-icon` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = main(list(words_of(arguments)))
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def finished_commands():
    return {}


@pytest.fixture
def cli_once(cli, tmp_path, tmp_path_factory, finished_commands):
    """Runs a command that must succeed, or copies its results if it has run on the same files.

    This is for a run that a test only starts from. Call it before patching anything.
    """

    def run(*arguments):
        files = {
            (path.relative_to(tmp_path), hash(content))
            for path, content in contents(tmp_path).items()
        }
        key = tuple(words_of(arguments)), frozenset(files)
        if key in finished_commands:
            shutil.copytree(finished_commands[key][1], tmp_path, dirs_exist_ok=True)
        else:
            outcome, kept = cli(*arguments).ok(), tmp_path_factory.mktemp("finished")
            finished_commands[key] = outcome, shutil.copytree(tmp_path, kept, dirs_exist_ok=True)
        return finished_commands[key][0]

    return run


@pytest.fixture
def no_pictures(monkeypatch):
    """A report's charts are left blank, which saves seconds."""
    monkeypatch.setattr("sklearn.manifold.TSNE.fit_transform", lambda _, points: points[:, :2])
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def adapting_hurts(monkeypatch):
    """The verdict of `adapt` is that it hurt, which no small run gives reliably."""
    finding = "hurt", "Adapting may well have hurt."
    monkeypatch.setattr("wilds_icon.judging.verdict.weigh", lambda *_: finding)


@pytest.fixture
def script(tmp_path):
    """Runs run_expt_icon.py in a process of its own, in an empty folder."""

    def run(*arguments, cwd=tmp_path):
        command = [sys.executable, REPO / "run_expt_icon.py", *words_of(arguments)]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def with_imports(tmp_path):
    """Runs `wilds-icon` in a process of its own, and also gives the modules that it imported."""

    def run(flags):
        command = [sys.executable, "-X", "importtime", "-m", "wilds_icon", *flags.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        return Outcome(done.returncode, done.stdout, done.stderr), imported

    return run


@pytest.fixture
def folders(tmp_path):
    """Writes the class folders S and T, and returns the flags that name them."""
    write_domain(tmp_path / "S", 0)
    write_domain(tmp_path / "T", 3)
    return "adapt --source S --target T --log_dir run"


@pytest.fixture
def aligned_folders(folders, tmp_path):
    """The same, with enough samples that `adapt` aligns T."""
    write_domain(tmp_path / "S", 0, 15)
    write_domain(tmp_path / "T", 3, 15)
    return folders


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return write_text_model(tmp_path_factory.mktemp("text_model"))


@pytest.fixture
def joint_model(tmp_path, text_model):
    """A SigLIP with random weights, and the text model's dozen words."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    config = transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": len(WORDS.split()), "max_position_embeddings": 8},
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
    )
    torch.manual_seed(0)
    transformers.SiglipModel(config).save_pretrained(tmp_path / "joint")
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model, pad_token="[PAD]")
    tokenizer.save_pretrained(tmp_path / "joint")
    return "--model joint --image_size 32 --n_epochs 1 --steps_per_epoch 5"


@pytest.fixture
def tables(tmp_path, text_model):
    """Writes the tables S.csv and T.csv, and returns the flags that name them and a model."""
    write_table(tmp_path / "S.csv", reviews("book"))
    write_table(tmp_path / "T.csv", reviews("oven"))
    return [
        "adapt --source S.csv --target T.csv --log_dir run --precision fp32 --model",
        text_model,
    ]


@pytest.fixture
def numbers(tmp_path):
    """Writes tables of features, S.csv and a drifted T.csv, and returns the flags naming them."""
    measurements().to_csv(tmp_path / "S.csv", index=False)
    measurements(drift=5, seed=1).to_csv(tmp_path / "T.csv", index=False)
    return "adapt --source S.csv --target T.csv --log_dir run"

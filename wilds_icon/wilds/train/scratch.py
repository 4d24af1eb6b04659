"""A folder for a run that is not kept."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wilds_icon.runtime import processes


@contextmanager
def scratch_folder(log_dir: Path) -> Iterator[Path]:
    """A hidden folder that all processes share, on the disk that `log_dir` is or will be on."""
    parent = next(path for path in (log_dir, *log_dir.parents) if path.is_dir())
    folder = processes.on_main(lambda: tempfile.mkdtemp(prefix=".scratch-", dir=parent))
    try:
        yield Path(folder)
        processes.collect(None)  # until every process has finished with it
    finally:
        if processes.rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)

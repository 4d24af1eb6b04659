"""`--help` tells the truth about defaults, and a slip is refused before anything heavy loads."""

import re

import pytest

from wilds_icon.cli.flags import as_typed
from wilds_icon.cli.main import main


@pytest.fixture
def help_of(capsys, monkeypatch):
    """Gives a command's help on lines too wide to wrap."""
    monkeypatch.setenv("COLUMNS", "1000")

    def read(command, flag="--help"):
        with pytest.raises(SystemExit):
            main([command, flag])
        return re.sub(r"\n {6,}", " ", capsys.readouterr().out)

    return read


@pytest.mark.parametrize(
    ("flags", "case"),
    [
        ("train --algorithm ICON --dataset fmow", "fmow"),
        ("train --algorithm ICON --dataset civilcomments", "civilcomments"),
        ("adapt --source S --target T --log_dir run", "images"),
        ("adapt --source S.csv --target T.csv --log_dir run", "texts"),
        ("classic DIR --data VisDA2017 --source Synthetic --target Real", "VisDA2017"),
        ("pretrain --dataset camelyon17", "camelyon17"),
    ],
)
def test_each_default_in_the_help_is_the_one_that_a_run_gets(cli, help_of, flags, case):
    used = cli(flags, "--dry_run").json() | {"dry_run": False}
    checked = 0
    text = help_of(flags.split()[0], "--help" if "pretrain" in flags else "--help-all")
    for flag, shown in re.findall(r"  --([\w-]+).*\(default: (.*)\)", text):
        usual, *exceptions = shown.split("; ")
        if usual != "by data set":
            expected = dict(part.split(": ") for part in exceptions).get(case, usual)
            assert as_typed(used.get(flag.replace("-", "_"))) == expected, flag
            checked += 1
    assert checked > 15


@pytest.mark.parametrize("command", ["train", "adapt", "classic"])
def test_the_short_help_has_about_twenty_flags_and_the_long_one_has_all(help_of, command):
    short, whole = (
        set(re.findall(r"^  (?:-\w(?: \S+)?, )?(--[\w-]+)", help_of(command, flag), re.M))
        for flag in ("--help", "--help-all")
    )
    assert 15 <= len(short) <= 22
    assert short < whole
    assert len(whole) > 55
    assert "--help-all" in help_of(command)


@pytest.mark.parametrize(
    "flags",
    [
        "adapt --source typo --target . --log_dir run",
        "adapt --source . --target typo --log_dir run",
        "predict typo . --out predictions.csv",
        "predict . typo --out predictions.csv",
        "export typo --out model.onnx",
        "report . typo",
        "classic typo -s A -t W",
        "submit typo --out submission",
        "train --algorithm ICON --dataset fmow --teacher_model_path typo",
        "train --algorithm ICON --dataset digits --pretrained_model_path typo",
        "train --algorithm ICON --dataset digits --typo 1",
    ],
)
def test_a_wrong_path_or_flag_is_refused_before_torch_is_imported(flags, with_imports, tmp_path):
    outcome, imported = with_imports(flags)
    outcome.refused("typo")
    assert "torch" not in imported
    assert not list(tmp_path.iterdir())

"""The argument parser: flags made from a config's fields, their help, and their defaults.

The flags are spelt as WILDS spells them. One that is not given stays out of the parsed result, so
that a recipe can fill it in.
"""

import argparse
import ast
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, get_args, get_origin

from wilds_icon.errors import UserError
from wilds_icon.method.config import IconConfig
from wilds_icon.method.terms import known_terms
from wilds_icon.options import options

# For these flags, "none" is a path like any other.
PATHS = ("wilds_dir", "pretrained_model_path", "teacher_model_path", "target_labels")
MAIN_GROUP = "the flags that most people need"
# With more exceptions to its usual value than this, a default is said to depend on the data set.
MOST_EXCEPTIONS = 2


class HelpAll(argparse.Action):
    """Prints the help with every flag."""

    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print(parser.format_all_help(), end="")
        parser.exit()


class Parser(argparse.ArgumentParser):
    """Reports a mistake as one message, takes no abbreviations, and shows defaults in its help.

    `recipe_defaults` describes, by name, the defaults that are filled in after parsing.
    """

    def __init__(
        self, recipe_defaults: Callable[[], Mapping[str, str]] = dict, **kwargs: Any
    ) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self.recipe_defaults = recipe_defaults
        self.main_actions: list[argparse.Action] = []

    def main_group(self) -> Any:
        """Add the group of flags that `--help` shows. `--help-all` then shows the others."""
        about = "show every flag"
        self.add_argument(
            "--help-all", action=HelpAll, nargs=0, help=about, default=argparse.SUPPRESS
        )
        group = self.add_argument_group(MAIN_GROUP)
        self.main_actions = group._group_actions
        return group

    def format_help(self) -> str:
        if not self.main_actions:
            return self.format_all_help()
        self._show_defaults()
        formatter = self.formatter_class(prog=self.prog)
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        formatter.start_section(MAIN_GROUP)
        formatter.add_arguments([x for x in self._actions if not x.option_strings])
        formatter.add_arguments(self.main_actions)
        formatter.end_section()
        formatter.add_text(f"`{self.prog} --help-all` shows every flag.")
        return formatter.format_help()

    def format_all_help(self) -> str:
        self._show_defaults()
        return super().format_help()

    def _show_defaults(self) -> None:
        defaults = self.recipe_defaults()
        for action in self._actions:
            plain = (
                None if action.default is argparse.SUPPRESS or action.nargs == 0 else action.default
            )
            default = defaults.get(action.dest, plain)
            if default is not None and "default:" not in (action.help or ""):
                action.help = f"{action.help or ''} (default: {default})".lstrip()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` lists the flags.")


class KeyValues(argparse.Action):
    """Parses KEY=VALUE words into a dictionary."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        if bad := [word for word in values if "=" not in word]:
            raise argparse.ArgumentError(self, f"expected KEY=VALUE, not {bad[0]}")
        pairs = (word.split("=", 1) for word in values)
        setattr(namespace, self.dest, {key: _literal(text) for key, text in pairs})


class BooleanOrWords(argparse.Action):
    """Takes True, False or nothing, as a boolean flag does, or else some words."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        booleans = {(): True, ("true",): True, ("false",): False}
        setattr(namespace, self.dest, booleans.get(tuple(map(str.lower, values)), values))


def _literal(text: str) -> Any:
    """Read a text as a Python number, tuple, None or boolean if it is one."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected True or False, not {text}")
    return text.lower() == "true"


def _or_none(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def optional(text: str) -> Any:
        return None if text.lower() == "none" else convert(text)

    optional.__name__ = convert.__name__  # argparse names the type in its message
    return optional


def add_flag(group: Any, name: str, kind: Any, description: str) -> None:
    """Add a flag that parses its words into this type."""
    optional = isinstance(kind, UnionType)
    if optional:
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
    how: dict[str, Any]
    if kind is bool:
        how = {"type": _boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
    elif get_origin(kind) is Literal:
        how = {"choices": get_args(kind)}
    elif get_origin(kind) is dict:
        how = {"action": KeyValues, "nargs": "*", "metavar": "KEY=VALUE"}
    elif get_origin(kind) is tuple:
        how = {
            "type": get_args(kind)[0],
            "nargs": "+",
            "metavar": get_args(kind)[0].__name__.upper(),
        }
    else:
        convert = _or_none(kind) if optional and name not in PATHS else kind
        how = {"type": convert, "metavar": kind.__name__.upper()}
    if name == "align" and "columns" in description:
        how = {"action": BooleanOrWords, "nargs": "*", "metavar": "BOOL_OR_COLUMN"}
    if name == "min_recall":
        how |= {"action": "extend", "metavar": "CLASS=SHARE"}
    if name == "source":
        how["action"] = "append"
    names = ["-d", "--dataset"] if name == "dataset" else [f"--{name}"]
    group.add_argument(*names, help=description, default=argparse.SUPPRESS, **how)


def add_options(group: Any, fields: Iterable[Field[Any]]) -> None:
    for item in fields:
        add_flag(group, item.name, item.type, item.metadata["help"])


def add_run_flags(
    parser: Parser, config: Any, main: Collection[str], parts: Mapping[str, Any] | None = None
) -> None:
    """Add a config's options. `--help` shows those that `main` names.

    `parts` has the titles of more groups, and the base classes whose options go there.
    """
    by_name = {item.name: item for item in options(config)}
    add_options(parser.main_group(), [by_name.pop(name) for name in main])
    for title, part in (parts or {}).items():
        own = [by_name.pop(item.name) for item in options(part) if item.name in by_name]
        add_options(parser.add_argument_group(title), own)
    add_options(parser.add_argument_group("the rest of the run"), by_name.values())


def add_method_flags(parser: argparse.ArgumentParser) -> None:
    """Add the `--icon_*` flags, with those of any terms that a user has registered."""
    method = parser.add_argument_group("the method")
    for term in known_terms():
        add_flag(method, f"icon_{term}_weight", float, f"weight of `{term}`; 0 turns it off")
        add_flag(method, f"icon_{term}_start_epoch", int, f"first epoch in which `{term}` counts")
    for item in options(IconConfig):
        add_flag(method, f"icon_{item.name}", item.type, item.metadata["help"])


def add_output(parser: argparse.ArgumentParser, description: str, **how: Any) -> None:
    parser.add_argument("--out", type=Path, help=description, **how)
    parser.add_argument("--overwrite", action="store_true", help="replace that file")


def claim_output(out: Path, overwrite: bool, flag: str = "--out") -> None:
    """Refuse an output file that is a folder, or that exists and may not be replaced."""
    if out.is_dir():
        raise UserError(f"{flag} {out} is a folder. Name a file.")
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists. Choose another {flag}, or add --overwrite.")


def describe_defaults(cases: Mapping[str, Mapping[str, Any]], *required: str) -> dict[str, str]:
    """Describe each flag's default, from the resolved flags of each data set or kind of input."""
    described = {}
    for name in {name for flags in cases.values() for name in flags} - set(required):
        by_value: dict[str, list[str]] = {}
        for case, flags in cases.items():
            by_value.setdefault(as_typed(flags.get(name)), []).append(case)
        usual, *others = sorted(by_value, key=lambda value: -len(by_value[value]))
        exceptions = [f"{case}: {value}" for value in others for case in by_value[value]]
        brief = len(exceptions) <= MOST_EXCEPTIONS
        described[name] = "; ".join([usual, *exceptions]) if brief else "by data set"
    return described


def as_typed(value: Any) -> str:
    """Write a value as one would type it after its flag."""
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return " ".join(map(str, value)) or "none"
    return "none" if value is None else str(value)

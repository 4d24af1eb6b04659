"""`wilds-icon classic`: Office-Home, VisDA-2017 and Office-31, with the authors' flags."""

import json
import sys
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from wilds_icon.adapting.classic import CONFIDENT_PAIRS, resolve_classic
from wilds_icon.adapting.config import AdaptConfig, Selection
from wilds_icon.errors import UserError
from wilds_icon.inputs.domains import DOMAINS

# Each flag's spellings, its type or its choices, and its help.
FLAGS: list[tuple[str, Any, str]] = [
    ("--source -s", str, "Ar, Cl, Pr or Rw; A, D or W; Synthetic"),
    ("--target -t", str, "the same; Real"),
    ("--all", bool, "run every transfer that has not finished, and print the table"),
    ("--algorithm", ("ICON", "ERM", "FixMatch"), "default: ICON"),
    ("--recipe", ("paper", "robust"), "ICON's objective; default: paper"),
    ("--arch -a", str, "a torchvision ResNet, or any timm or Hugging Face name"),
    ("--pretrained", bool, "start from the model's weights"),
    ("--freeze-backbone", bool, "compute features once, and train only what follows"),
    ("--image-size", int, "the side of the crop"),
    ("--center-crop", bool, "crop S at the centre, not at random"),
    ("--bottleneck-dim", int, "features between the backbone and the heads"),
    ("--epochs", int, "the model is evaluated after each"),
    ("--iters-per-epoch -i", int, "steps in an epoch"),
    ("--batch-size -b", int, "images of each domain in a step"),
    ("--optim", ("sam", "sgd"), "sam is adaptive SAM round SGD"),
    ("--lr --learning-rate", float, "the backbone learns at a tenth of it"),
    ("--lr-gamma", float, "the rate is lr (1 + gamma step)^-decay"),
    ("--lr-decay", float, "see --lr-gamma"),
    ("--momentum", float, "of SGD"),
    ("--weight-decay --wd", float, "weight decay"),
    ("--rho", float, "the radius of SAM"),
    ("--w-st", float, "weight of `self_training`"),
    ("--threshold", float, "confidence that a pseudo-label needs"),
    ("--w-transfer", float, "weight of `entropy`"),
    ("--temperature", float, "temperature of `entropy`"),
    ("--alpha", float, "Tsallis index of `entropy`"),
    ("--w-inv", float, "weight of `invariance`"),
    ("--inv-start-epoch", int, "first epoch of `invariance`"),
    ("--con-start-epoch", int, "first epoch of `consistency` and `cluster_source`"),
    ("--con-mode", tuple(CONFIDENT_PAIRS), "`consistency`'s pairs: by rank or by cosine"),
    ("--back-cluster-start-epoch", int, "epoch from which `cluster` trains the backbone"),
    ("--topk", int, "samples pair up if their k largest features coincide"),
    ("--dim-reduction", ("none", "umap"), "what the rank statistics read"),
    ("--reduced-dim", int, "size of the UMAP embedding"),
    ("--eqinv", bool, "add EqInv"),
    ("--source-val", float, "the share of S that is held out; the authors hold out none"),
    ("--select", get_args(Selection), "how the epoch is chosen; none reads T's labels"),
    ("--per-class-eval", bool, "score by the mean of the classes' accuracies"),
    ("--seed", int, "seed of the heads, batches and views"),
    ("--precision", ("auto", "fp32", "bf16"), "auto: bf16 where it is native"),
    ("--compile", bool, "run the backbone through torch.compile"),
    ("--workers -j", int, "processes that load images; default: 4 with a GPU"),
    ("--print-freq -p", int, "steps between rows of terms.csv"),
    ("--log-root", str, "default: logs"),
    ("--exp-name", str, "the run's folder in --log-root; default: as in Ar2Cl"),
    ("--resume", bool, "continue the run"),
    ("--checkpoint-minutes --checkpoint_minutes", float, "time between checkpoints; default: 3"),
    ("--overwrite", bool, "replace the run"),
    ("--dry_run --dry-run", bool, "print the resolved settings as JSON, and stop"),
]


def add_classic_flags(parser: ArgumentParser) -> None:
    parser.add_argument("root", metavar="DIR", help="the data set's folder")
    parser.add_argument("-d", "--data", choices=DOMAINS, default="Office31")
    for names, kind, description in FLAGS:
        how: dict[str, Any] = {"choices": kind} if isinstance(kind, tuple) else {"type": kind}
        how = {"action": BooleanOptionalAction} if kind is bool else how
        parser.add_argument(*names.split(), help=description, default=SUPPRESS, **how)


def classic(**given: Any) -> None:
    flags = {"progress_bar": sys.stderr.isatty(), **given}
    if flags.pop("all", False):
        _all_transfers(flags)
    elif (config := resolve_classic(flags)).dry_run:
        print(json.dumps(config.to_flags(), indent=2))
    else:
        _run(config)


def _run(config: AdaptConfig) -> dict[str, Any]:
    from wilds_icon import processes
    from wilds_icon.adapting.run import run
    from wilds_icon.adapting.summary import describe
    from wilds_icon.inputs.classic import find_domain

    root, dataset = Path(config.other["root"]), config.dataset
    summary = run(
        config,
        lambda: (
            find_domain(root, dataset, config.source),
            find_domain(root, dataset, config.target),
        ),
    )
    processes.print_once(describe(config, summary))
    return summary


def _all_transfers(flags: dict[str, Any]) -> None:
    if flags.keys() & {"source", "target"}:
        raise UserError("--all runs every transfer. Leave out --source and --target.")
    transfers = list(permutations(DOMAINS[flags["data"]], 2))
    configs = {}
    for source, target in transfers[:1] if flags["data"] == "VisDA2017" else transfers:
        name = str(Path(flags.get("exp_name", ""), f"{source}2{target}"))
        own = {"source": source, "target": target, "exp_name": name}
        configs[f"{source}>{target}"] = resolve_classic(
            {"resume": not flags.get("overwrite"), **flags, **own}
        )
    if flags.get("dry_run"):
        print(json.dumps({name: it.to_flags() for name, it in configs.items()}, indent=2))
        return
    from wilds_icon import processes
    from wilds_icon.inputs.classic import find_domain

    for domain in DOMAINS[flags["data"]]:  # a missing one is named now, and not after days
        find_domain(Path(flags["root"]), flags["data"], domain)
    summaries = {name: _run(config) for name, config in configs.items()}
    processes.print_once(f"\n{_table(summaries, next(iter(configs.values())))}")


def _table(summaries: dict[str, Any], config: AdaptConfig) -> str:
    """The transfers and their mean, in percent, as Markdown."""
    rows = [["", *summaries, "Avg"], ["---"] * (len(summaries) + 2)]
    parts = {
        config.algorithm: summaries.values(),
        "oracle": [it["oracle"] for it in summaries.values()],
    }
    for title, results in parts.items():
        scores = [100 * result["metrics"]["target"][config.metric] for result in results]
        rows.append([title, *(f"{score:.1f}" for score in [*scores, fmean(scores)])])
    return "\n".join(f"| {' | '.join(cell.ljust(6) for cell in row)} |" for row in rows)

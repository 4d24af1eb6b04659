"""`wilds-icon classic`: Office-Home, VisDA-2017 and Office-31, with the authors' flags."""

import json
import logging
import sys
from argparse import SUPPRESS, BooleanOptionalAction
from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from wilds_icon.adapting.settings import as_it_began
from wilds_icon.cli.flags import Parser, describe_defaults
from wilds_icon.config.adapt import AdaptConfig, Selection
from wilds_icon.config.classic import CONFIDENT_PAIRS, DOMAINS, classic_layers, resolve_classic
from wilds_icon.config.recipes import describe_sources
from wilds_icon.data.readers.classic import find_domain, missing_domain
from wilds_icon.data.samples import UNKNOWN, Listing
from wilds_icon.errors import UserError, listed
from wilds_icon.runtime.files import read_json

# Each flag's spellings, its type or its choices, and its help.
FLAGS: list[tuple[str, Any, str]] = [
    ("--source -s", str, "Ar, Cl, Pr or Rw; A, D or W; Synthetic"),
    ("--target -t", str, "the same; Real"),
    ("--all", bool, "run every transfer that has not finished, and print the table"),
    (
        "--phase",
        ("train", "test", "analysis"),
        "test scores a finished run; analysis pictures it; default: train",
    ),
    ("--algorithm", ("ICON", "ERM", "FixMatch", "NoisyStudent"), "default: ICON"),
    ("--recipe", ("paper", "robust", "modern"), "the settings to start from; default: paper"),
    ("--arch -a", str, "a torchvision ResNet, or any timm or Hugging Face name"),
    ("--pretrained", bool, "start from the model's weights"),
    ("--freeze-backbone", bool, "compute features once, and train only what follows"),
    ("--image-size", int, "the side of the crop"),
    ("--center-crop", bool, "crop labelled images at the centre, not at random"),
    ("--augment", str, "added to the strong view: stain_jitter, tissue or package.module:function"),
    ("--device-views --device_views", bool, "make the views on the device"),
    ("--bottleneck-dim", int, "features between the backbone and the heads"),
    ("--epochs", int, "the model is evaluated after each"),
    ("--iters-per-epoch -i", int, "steps in an epoch"),
    ("--batch-size -b", int, "images of each domain in a step"),
    ("--gradient-accumulation-steps --gradient_accumulation_steps", int, "batches in a step"),
    ("--optim", ("sam", "sgd", "adamw"), "sam is adaptive SAM round SGD"),
    ("--lr --learning-rate", float, "learning rate of the bottleneck and the heads"),
    ("--backbone-lr-share --backbone_lr_share", float, "the backbone's rate, as a share of --lr"),
    ("--layer-decay --layer_decay", float, "each block's rate, as a share of the next's"),
    ("--head-first-steps --head_first_steps", int, "steps that train the heads first"),
    ("--lora-rank --lora_rank", int, "train the backbone through LoRA of this rank"),
    ("--lr-gamma", float, "the rate is lr (1 + gamma step)^-decay"),
    ("--lr-decay", float, "see --lr-gamma"),
    ("--momentum", float, "of SGD"),
    ("--weight-decay --wd", float, "weight decay"),
    ("--rho", float, "the radius of SAM"),
    ("--self-training", ("fixmatch", "noisy_student"), "ICON's kind; default: fixmatch"),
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
    ("--source-val", float, "the labelled share that is held out; the authors hold out none"),
    ("--select", get_args(Selection), "how the epoch is chosen; none reads the new data's labels"),
    ("--verdict", bool, "also train without adapting, and judge whether adapting helped"),
    ("--per-class-eval", bool, "score by the mean of the classes' accuracies"),
    ("--seed", int, "seed of the heads, batches and views"),
    ("--precision", ("auto", "fp32", "bf16"), "auto: bf16 where it is native"),
    ("--compile", bool, "run the backbone through torch.compile"),
    ("--workers -j", int, "processes that load images; default: 0 on a CPU"),
    ("--pass-batch-size --pass_batch_size", int, "images in a batch without gradients"),
    ("--print-freq -p", int, "steps between rows of terms.csv"),
    ("--log-root", str, "default: logs"),
    ("--exp-name", str, "the run's folder in --log-root; default: as in Ar2Cl"),
    ("--resume", bool, "continue the run"),
    ("--checkpoint-minutes --checkpoint_minutes", float, "time between checkpoints; default: 3"),
    ("--overwrite", bool, "replace the run"),
    ("--dry_run --dry-run", bool, "print the resolved settings as JSON, and stop"),
]
MAIN_FLAGS = (
    "--source", "--target", "--all", "--phase", "--algorithm", "--recipe", "--arch",
    "--freeze-backbone", "--epochs", "--iters-per-epoch", "--batch-size", "--lr", "--seed",
    "--log-root", "--exp-name", "--resume", "--overwrite", "--dry_run",
)  # fmt: skip

logger = logging.getLogger(__name__)


def add_classic_flags(parser: Parser) -> None:
    parser.add_argument("root", metavar="DIR", help="the data set's folder")
    main, rest = parser.main_group(), parser.add_argument_group("the other flags")
    main.add_argument("-d", "--data", choices=DOMAINS, default="Office31")
    for names, kind, description in FLAGS:
        how: dict[str, Any] = {"choices": kind} if isinstance(kind, tuple) else {"type": kind}
        how = {"action": BooleanOptionalAction} if kind is bool else how
        group = main if names.split()[0] in MAIN_FLAGS else rest
        group.add_argument(*names.split(), help=description, default=SUPPRESS, **how)


def classic_defaults() -> dict[str, str]:
    flags = {}
    for name, domains in DOMAINS.items():
        source, target, *_ = domains
        flags[name] = resolve_classic({"data": name, "source": source, "target": target}).to_flags()
    return describe_defaults(flags, "source", "target", "data", "root")


def classic(phase: str = "train", **given: Any) -> None:
    """Train one transfer or all of them.

    The phase "test" scores their finished runs instead, and "analysis" writes their reports.
    """
    flags = {"progress_bar": sys.stderr.isatty(), **given}
    every = flags.pop("all", False)
    configs = _transfers(flags) if every else {"": _resolve(flags)}
    if flags.get("dry_run"):
        settings = {name: config.to_flags() for name, config in configs.items()}
        print(json.dumps(settings if every else settings[""], indent=2))
        logger.info("%s", describe_sources(classic_layers(given), given))
        return
    if phase == "train" and not Path(flags["root"]).is_dir():
        first = next(iter(configs.values()))
        raise missing_domain(Path(flags["root"]), first.dataset, first.sources[0])
    if phase == "analysis":
        _analyse(list(configs.values()))
    elif every:
        _all_transfers(configs, phase)
    elif phase == "test":
        _test(configs[""])
    else:
        _run(configs[""])


def _resolve(flags: dict[str, Any]) -> AdaptConfig:
    return as_it_began(partial(resolve_classic, flags))


def _domain(config: AdaptConfig, name: str | None) -> Listing:
    assert name is not None
    samples = find_domain(Path(config.other["root"]), config.dataset, name)
    return Listing.of(samples)._replace(where=name)


def _run(config: AdaptConfig) -> dict[str, Any]:
    from wilds_icon.outputs.summary import describe
    from wilds_icon.pipeline import Listings, run
    from wilds_icon.runtime import processes

    names = config.source, config.target
    summary = run(config, lambda: Listings(*(_domain(config, name) for name in names)))
    processes.print_once(describe(config, summary))
    return summary


def _test(config: AdaptConfig) -> dict[str, Any]:
    """Score a finished run's model on the target domain, print the result and return it."""
    from wilds_icon.runtime import processes

    result = evaluate_run(config, _finished_summary(config), _domain(config, config.target))
    processes.print_once(describe_evaluation(config, result))
    return result


def evaluate_run(config: AdaptConfig, summary: dict[str, Any], target: Listing) -> dict[str, Any]:
    """Classify the target domain with the run's saved model, and return the scores.

    The result has the keys of a summary. Its `config` is that with which the run was trained.
    """
    from wilds_icon.data.labels import LabelEncoder
    from wilds_icon.judging.scoring import class_accuracies, metrics
    from wilds_icon.outputs.predict import compute_outputs, reading_for
    from wilds_icon.runtime import processes
    from wilds_icon.saved_models import open_model

    processes.connect()
    model = open_model(config.folder)
    classes, reading = model.classes, reading_for(model.description, {})
    labels = LabelEncoder("classification", classes, reading).encode(target.names, target.where)
    if (labels == UNKNOWN).all():
        raise UserError(
            f"{config.target} has none of the classes of the run in {config.log_dir}, which are: "
            f"{listed(classes)}."
        )
    how: Any = {"workers": config.workers, "progress_bar": config.progress_bar}
    outputs = compute_outputs(model, target, reading, **how)
    predicted = outputs.decisions()
    by_class = {classes[label]: x for label, x in class_accuracies(predicted, labels).items()}
    return {
        **{key: summary[key] for key in ("algorithm", "config", "selected_epoch", "selected_by")},
        "metrics": {"target": metrics(predicted, labels, "classification")},
        "class_accuracy": {"target": by_class},
        "scores": {"target": outputs.measure(labels)},
    }


def describe_evaluation(config: AdaptConfig, result: dict[str, Any]) -> str:
    """Say which model was scored, and how well it did."""
    from wilds_icon.outputs.score_lines import score_lines

    trained, scores = result["config"], result["scores"]["target"]
    title = "The mean of the classes' accuracies" if config.per_class_eval else "Accuracy"
    lines = [
        f"{config.log_dir}: {result['algorithm']} from {trained['source']} to {trained['target']}, "
        f"epoch {result['selected_epoch']} (chosen by {result['selected_by']}).",
        *score_lines(f"On {scores['rows']:,} labels", scores),
        f"{title} on {config.target}: {result['metrics']['target'][config.metric]:.4f}",
    ]
    if config.per_class_eval:
        lines += [f"    {name:24}{x:.4f}" for name, x in result["class_accuracy"]["target"].items()]
    return "\n".join(lines)


def _finished_summary(config: AdaptConfig) -> dict[str, Any]:
    """Read the summary of the run that the config names. A run that has none is refused."""
    from wilds_icon.runs.adapt_folder import AdaptFolder

    folder = AdaptFolder(config)
    if folder.summary.exists():
        return read_json(folder.summary)
    if folder.checkpoint.exists():
        raise UserError(
            f"The run in {folder.path} has not finished. Continue it with --resume, without "
            f"--phase."
        )
    raise UserError(
        f"There is no finished run in {folder.path}. Train one without --phase, or name its "
        f"folder with --log-root and --exp-name."
    )


def _analyse(configs: list[AdaptConfig]) -> None:
    """Write each run's report, which has the picture of both domains' features."""
    from wilds_icon.outputs.report.page import write_report
    from wilds_icon.runtime import processes

    processes.connect()
    for config in configs:
        _finished_summary(config)
    for config in configs:
        run = config.folder
        processes.on_main(partial(write_report, [run], run / "report.html"))
        processes.print_once(f"The picture of both domains' features is in {run / 'report.html'}.")


def _transfers(flags: dict[str, Any]) -> dict[str, AdaptConfig]:
    """Resolve the settings of each of the data set's transfers, under names such as Ar>Cl."""
    if flags.keys() & {"source", "target"}:
        raise UserError("--all runs every transfer. Leave out --source and --target.")
    transfers = list(permutations(DOMAINS[flags["data"]], 2))
    configs = {}
    for source, target in transfers[:1] if flags["data"] == "VisDA2017" else transfers:
        name = str(Path(flags.get("exp_name", ""), f"{source}2{target}"))
        own = {"source": source, "target": target, "exp_name": name}
        configs[f"{source}>{target}"] = _resolve(
            {"resume": not flags.get("overwrite"), **flags, **own}
        )
    return configs


def _all_transfers(configs: dict[str, AdaptConfig], phase: str) -> None:
    """Train or test every transfer, and print their table."""
    from wilds_icon.runtime import processes

    first = next(iter(configs.values()))
    # A missing run or domain is named now, and not after days.
    if phase == "test":
        for config in configs.values():
            _finished_summary(config)
    else:
        for domain in DOMAINS[first.dataset]:
            find_domain(Path(first.other["root"]), first.dataset, domain)
    run_one = _test if phase == "test" else _run
    summaries = {name: run_one(config) for name, config in configs.items()}
    processes.print_once(f"\n{_table(summaries, first)}")


def _table(summaries: dict[str, Any], config: AdaptConfig) -> str:
    """Write each transfer's score and their mean, in percent, as a Markdown table."""
    rows = [["", *summaries, "Avg"], ["---"] * (len(summaries) + 2)]
    runs = list(summaries.values())
    parts = {"/".join(sorted({run["algorithm"] for run in runs})): runs}
    if all("oracle" in run for run in runs):  # --phase test has only the chosen epoch's model
        parts["oracle"] = [run["oracle"] for run in runs]
    for title, results in parts.items():
        scores = [100 * result["metrics"]["target"][config.metric] for result in results]
        rows.append([title, *(f"{score:.1f}" for score in [*scores, fmean(scores)])])
    return "\n".join(f"| {' | '.join(cell.ljust(6) for cell in row)} |" for row in rows)

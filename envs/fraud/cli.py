"""The `jaxrl fraud` commands. Building the parser must import nothing heavy."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from jaxrl.core.errors import UserError

from . import names, printing

_SCRIPTS = "a template file, a folder of them, scenarios, or a table of labelled messages"


def add_commands(subparsers: Any) -> None:
    """Adds `fraud` and its subcommands to the result of `add_subparsers`."""
    summary = "test a scam detector on whole conversations"
    parser = subparsers.add_parser("fraud", help=summary, description=summary)
    commands = parser.add_subparsers(dest="fraud_command", metavar="COMMAND", required=True)
    for name, add, run, summary in (
        ("self-play", _add_self_play, _self_play, "play an analyzer against scripted senders"),
        ("score", _add_score, _score, "score an analyzer on a labelled file"),
        ("fit", _add_fit, _fit, "fit a detector that needs no language model"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        add(command)


def _option(parser: Any, flag: str, default: Any, meaning: str, metavar: str = "N") -> None:
    meaning = f"{meaning} (default: {default})"
    parser.add_argument(flag, type=type(default), default=default, metavar=metavar, help=meaning)


def _add_analyzer(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("the analyzer (default: the rules)")
    add = group.add_argument
    add(
        "--analyzer",
        metavar="WHICH",
        help="rules, always_flag, never_flag, a run folder, a file from `jaxrl fraud fit`, "
        "FILE.py:FUNCTION or MODULE:FUNCTION",
    )
    add("--cache-key", metavar="TEXT", help="keep a function's scores on disk under this key")
    add("--classifier", metavar="NAME", help="a Hugging Face classifier, by name or folder")
    add("--scam-label", metavar="LABEL", help="the classifier's label for a scam")
    add("--model", metavar="NAME", help="a causal language model (default: the adapter's own)")
    add("--lora-path", metavar="DIR", help="a LoRA adapter for it")
    add("--prompt", metavar="FILE", help="its system message, in place of ours")
    _option(group, "--max-new-tokens", names.MAX_NEW_TOKENS, "its longest reply")
    add("--no-cache", action="store_true", help="neither read nor write the cache of scores")
    _option(group, "--threshold", names.THRESHOLD, "the score from which it flags", "X")
    return group


def _analyzer(args: argparse.Namespace) -> Any:
    import dataclasses

    speaks = args.model is not None or args.lora_path is not None
    if speaks + (args.classifier is not None) + (args.analyzer is not None) > 1:
        raise UserError("Give only one of --analyzer, --classifier, and --model or --lora-path.")
    if args.prompt and not speaks:
        raise UserError("--prompt is for a language model. Add --model or --lora-path.")
    if args.scam_label and args.classifier is None:
        raise UserError("--scam-label is for a classifier. Add --classifier.")

    from . import choosing

    chosen = args.analyzer or "rules"
    if speaks or args.classifier is not None:
        from . import models
        from .reading import read_text

        if speaks:
            prompt = read_text(Path(args.prompt)).strip() if args.prompt else models.PROMPT
            chosen = models.language_model(
                args.model, args.lora_path, prompt=prompt, max_new_tokens=args.max_new_tokens
            )
        else:
            chosen = models.classifier(args.classifier, args.scam_label)
    analyzer = choosing.choose(chosen, args.cache_key)
    return dataclasses.replace(analyzer, identity=None) if args.no_cache else analyzer


def _add_self_play(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _option(parser, "--episodes", 100, "how many to play")
    _option(parser, "--seed-base", 1000, "the first one's seed")
    add("--data", metavar="PATH", help=f"{_SCRIPTS} (default: the shipped scripts)")
    add("--split", choices=names.SPLITS, help="default: all, but test for a run on its own data")
    add("--classic", action="store_true", help="the original's rules, faults included")
    add("--consultation", action="store_true", help="in classic, the bank asks the rules")
    _option(parser, "--scam-share", names.SCAM_SHARE, "the share of scams", "X")
    _option(parser, "--profiles", ",".join(names.PROFILES), "the victims' cycle", "A,B")
    add("--gullibility", type=_gullibility, metavar="PROFILE=X,...", help="such as senior=1.2")
    add("--no-regulator", action="store_true", help="keep the regulator's weights as they start")
    add("--novelty", choices=names.NOVELTY_RULES, default="length", help="the scammer's bonus")
    _option(parser, "--embedding-model", names.EMBEDDING_MODEL, "for that bonus", "NAME")
    group = _add_analyzer(parser)
    _option(group, "--hold-threshold", names.HOLD_THRESHOLD, "and holds the payment", "X")
    group = parser.add_argument_group("output")
    _option(group, "--log-path", "logs/self_play.json", "an earlier log is renamed", "FILE")
    add = group.add_argument
    add("--no-log", action="store_true", help="write no log")
    add("--json", action="store_true", help="print the summary as JSON")
    add("--wandb-project", metavar="NAME", help="also log to Weights & Biases")
    add("--no-wandb", action="store_true", help="do not, even if a project is named")
    add("--tensorboard", action="store_true", help="also log for TensorBoard, beside the log")


def _gullibility(text: str) -> dict[str, float]:
    try:
        pairs = (pair.split("=") for pair in text.split(","))
        return {profile.strip(): float(value) for profile, value in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not like senior=1.2,semi_urban=1") from None


def _self_play(args: argparse.Namespace) -> None:
    from jaxrl.core.settings import validate
    from jaxrl.runs import machine, trackers

    machine.setup()
    from . import episode_log, self_play

    thresholds = args.threshold, args.hold_threshold
    self_play.check(args.episodes, args.seed_base, args.scam_share, args.novelty, *thresholds)
    project, path = None if args.no_wandb else args.wandb_project, Path(args.log_path)
    asked = {"wandb_project": project, "tensorboard": args.tensorboard}
    tracking = validate(trackers.TrackerSettings, asked)
    if not args.no_log:
        episode_log.check_destination(path)
    same = "episodes seed_base data split classic consultation scam_share gullibility novelty"
    same += " embedding_model threshold hold_threshold"
    options = {name: getattr(args, name) for name in same.split()}
    options["profiles"] = [name.strip() for name in args.profiles.split(",")]
    log = self_play.self_play(_analyzer(args), regulator=not args.no_regulator, **options)

    print(json.dumps(log.summary, indent=2) if args.json else printing.summary(log.summary))
    if not args.no_log:
        kept = log.save(path)
        earlier = f". The earlier log is now {kept}" if kept else ""
        print(f"Saved in {path}{earlier}", file=sys.stderr)
    if project or args.tensorboard:
        path.parent.mkdir(parents=True, exist_ok=True)
        options["analyzer"] = log.summary["analyzer"]
        with trackers.opened(tracking, path.parent, path.stem, options) as tracker:
            for episode, figures in log.curves():
                tracker.log("episodes", episode, figures)
            tracker.summarise(log.summary)


def _add_score(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=_SCRIPTS)
    parser.add_argument("--json", action="store_true", help="print JSON, with every score")
    _add_analyzer(parser)


def _score(args: argparse.Namespace) -> None:
    from .analyzers import check_threshold
    from .reading import read_scripts
    from .scoring import score

    check_threshold(args.threshold)
    scripts = read_scripts(args.file)
    report = score(scripts, _analyzer(args), threshold=args.threshold)
    print(json.dumps(report, indent=2) if args.json else printing.scores(report))


def _add_fit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=_SCRIPTS)
    parser.add_argument("--out", metavar="FILE.npz", required=True, help="the detector to write")
    meaning = "the largest share of any file's benign scripts to flag, held out"
    _option(parser, "--false-alarms", names.FALSE_ALARMS, meaning, "X")
    _option(parser, "--seed", 0, "fixes the folds")


def _fit(args: argparse.Namespace) -> None:
    if os.path.lexists(args.out):
        raise UserError(f"{args.out} already exists. Choose another name.")
    from .fitting import fit_detector
    from .reading import read_scripts

    sources = {file: read_scripts(file) for file in args.files}
    fit = fit_detector(sources, false_alarms=args.false_alarms, seed=args.seed)
    fit.detector.save(args.out)
    print(printing.fit(fit.held_out, fit.left_out))
    print(f"Saved in {args.out}")

"""The commands `list`, `train`, `resume` and `evaluate`."""

import argparse
import datetime
import json
import re
import sys
import textwrap
import tomllib
from typing import Any

from jaxrl.core.errors import UserError
from jaxrl.runs import catalogue


def add_commands(commands: Any) -> None:
    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        parser.set_defaults(run=run)
        return parser

    command("list", _list, "show the recipes and environments")

    train = command("train", _train, "run a recipe and score the result against baselines")
    train.add_argument("recipe", metavar="RECIPE", help="a shipped recipe's name, or a TOML file")
    train.add_argument("--out", metavar="DIR", help="a new run folder (default: under runs/)")
    train.add_argument("--seed", type=int, metavar="N", help="the first seed")
    train.add_argument("--seeds", type=int, metavar="N", help="how many seeds to train at once")
    _add_set(train, "change a setting, as in ppo.total_steps=1e6")
    train.add_argument(
        "--sweep",
        type=axis,
        action="append",
        default=[],
        metavar="KEY=V1,V2",
        help="train every value with every seed, and rank them (repeat it for all combinations)",
    )
    _add_hosts(train)

    resume = command("resume", _resume, "finish an interrupted run, or extend a finished one")
    resume.add_argument("folder", metavar="DIR", help="the run folder, or its mirror")
    resume.add_argument("--out", metavar="DIR", help="go on in this new folder, mirrored to DIR")
    _add_set(resume, "lengthen the last stage, as in ppo.total_steps=1e7, or move the mirror")
    _add_hosts(resume)

    evaluate = command("evaluate", _evaluate, "score a run's policies on test episodes")
    evaluate.add_argument("folder", metavar="DIR", help="the run folder")
    evaluate.add_argument("--episodes", type=int, metavar="N", help="episodes for each seed")
    evaluate.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _add_set(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"{summary} (repeatable)",
    )


def _add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the same command on each.")
    group.add_argument(
        "--distributed", action="store_true", help="find the others through Slurm, MPI or the TPU"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or here, the first's address")
    group.add_argument("--processes", type=int, metavar="N", help="how many there are")
    group.add_argument("--process", type=int, metavar="I", help="which this is, from 0")


def axis(text: str) -> tuple[str, list[Any]]:
    """KEY=V1,V2, where each value is as for `setting`."""
    key, equals, values = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form KEY=V1,V2")
    return key, [_value(item) for item in _items(values)]


def _items(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    items = re.findall(r"""(?:\[(?:[^][]|\[[^][]*\])*\]|"[^"]*"|[^,])+""", text)
    return [item.strip() for item in items if item.strip()]


def setting(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where VALUE is TOML or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form KEY=VALUE")
    return key, _value(value)


def _value(text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # A shell strips the quotes from ["bc", "ppo"].
        is_list = text.startswith("[") and text.endswith("]")
        return [_value(item) for item in _items(text[1:-1])] if is_list else text
    return text if isinstance(value, datetime.date | datetime.time) else value


def _list(options: argparse.Namespace) -> None:
    from jaxrl.env import registry

    recipes = catalogue.shipped()
    print("Recipes, for `jaxrl train NAME`:")
    for name, path in recipes.items():
        print(f"  {name:<{max(map(len, recipes))}}  {catalogue.read(path)['description']}")
    print("\nEnvironments, for `--set env.name=NAME`:")
    for names in (sorted(registry.registered()), registry.gymnax_names()):
        lines = textwrap.wrap(", ".join(names), 78, break_on_hyphens=False)
        print(*(f"  {line}" for line in lines), sep="\n")
    print("\nName one of your own as my_file:MyEnv, and a Pgx game as in pgx:tic_tac_toe.")
    print("To score or collect in any of Gymnasium's, name it as in gymnasium:Hopper-v5.")


def _training(options: argparse.Namespace) -> Any:
    from jaxrl.runs import machine

    machine.setup()
    cluster = [getattr(options, name, None) for name in ("coordinator", "processes", "process")]
    if getattr(options, "distributed", False) or cluster != [None] * 3:
        machine.join(*cluster)
    from jaxrl.runs import training

    return training


def _train(options: argparse.Namespace) -> None:
    if len(sweep := dict(options.sweep)) < len(options.sweep):
        raise UserError("--sweep names a key twice. Give all its values at once, as KEY=V1,V2.")
    run = _training(options).train(
        catalogue.find(options.recipe),
        out=options.out,
        seed=options.seed,
        seeds=options.seeds,
        overrides=dict(options.set),
        sweep=sweep,
    )
    _print_run(run)


def _resume(options: argparse.Namespace) -> None:
    training = _training(options)
    _print_run(training.resume(options.folder, out=options.out, overrides=dict(options.set)))


def _evaluate(options: argparse.Namespace) -> None:
    summary = _training(options).evaluate(options.folder, episodes=options.episodes)
    if options.json:
        print(json.dumps(summary, indent=2))
    else:
        _print_table(summary, sys.stdout)


def _print_run(run: Any) -> None:
    from jaxrl.runs import hosts
    from jaxrl.runs.folder import RunFolder
    from jaxrl.runs.run_settings import STANDARD_OUTPUT

    if not hosts.is_first():
        return
    settings = catalogue.read(RunFolder.open(run.path).recipe).get("run", {})
    # Standard output may be kept for the episodes' lines.
    file = sys.stderr if settings.get("episode_log") == STANDARD_OUTPUT else sys.stdout
    print(file=file)
    _print_table(run.summary, file)
    print(f"Saved in {run.path}", file=file)


def _print_table(summary: dict[str, Any], file: Any) -> None:
    from rich.console import Console

    from jaxrl.runs import table

    Console(file=file).print(table.render(summary))

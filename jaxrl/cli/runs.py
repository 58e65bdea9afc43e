"""The commands `list`, `train`, `resume` and `evaluate`."""

import argparse
import datetime
import json
import textwrap
import tomllib
from typing import Any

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
    train.add_argument(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting, as in ppo.total_steps=1e6 (repeatable)",
    )

    resume = command("resume", _resume, "finish an interrupted run")
    resume.add_argument("folder", metavar="DIR", help="the run folder")

    evaluate = command("evaluate", _evaluate, "score a run's policies on test episodes")
    evaluate.add_argument("folder", metavar="DIR", help="the run folder")
    evaluate.add_argument("--episodes", type=int, metavar="N", help="episodes for each seed")
    evaluate.add_argument("--json", action="store_true", help="print JSON instead of a table")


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
        return [_value(item.strip()) for item in text[1:-1].split(",")] if is_list else text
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
    print("\nTo score or collect in any of Gymnasium's, name it as in gymnasium:Hopper-v5.")


def _training() -> Any:
    from jaxrl.runs import machine

    machine.setup()
    from jaxrl.runs import training

    return training


def _train(options: argparse.Namespace) -> None:
    run = _training().train(
        catalogue.find(options.recipe),
        out=options.out,
        seed=options.seed,
        seeds=options.seeds,
        overrides=dict(options.set),
    )
    _print_run(run)


def _resume(options: argparse.Namespace) -> None:
    _print_run(_training().resume(options.folder))


def _evaluate(options: argparse.Namespace) -> None:
    summary = _training().evaluate(options.folder, episodes=options.episodes)
    if options.json:
        print(json.dumps(summary, indent=2))
    else:
        _print_table(summary)


def _print_run(run: Any) -> None:
    print()
    _print_table(run.summary)
    print(f"Saved in {run.path}")


def _print_table(summary: dict[str, Any]) -> None:
    from rich.console import Console

    from jaxrl.runs import table

    Console().print(table.render(summary))

"""The fraud simulation's figures: speed, learning, and the detector on real files.

python benchmarks/fraud.py speed [--data PATH]
python benchmarks/fraud.py ppo|attack [--data PATH] [--splits N] [--out DIR]
python benchmarks/fraud.py detector REFERENCE [--test]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxrl


def speed(args: argparse.Namespace) -> None:
    """Whole calls of `self_play`, summary included. The first one also compiles."""
    from jaxrl_envs.fraud.self_play import self_play

    episodes = 2_000_000
    for name, options in {
        "classic": {"classic": True},
        "default": {},
        "default, no regulator": {"regulator": False},
    }.items():
        seconds = []
        for _ in range(4):
            began = time.perf_counter()
            rate = self_play(episodes=episodes, data=args.data, **options).summary["detection_rate"]
            seconds.append(time.perf_counter() - began)
        rates = [episodes / s for s in seconds[1:]]
        print(
            f"{name}: {statistics.median(rates):,.0f} episodes/s ({min(rates):,.0f} to "
            f"{max(rates):,.0f}), first call {seconds[0]:.1f} s, detection {rate}"
        )


def _train(args: argparse.Namespace, recipe: str, name: str, split: int, **env: object) -> dict:
    """The run's summary. One that is already in --out is not trained again."""
    out = args.out / f"{name}-{split}"
    if not (out / "summary.json").exists():
        overrides = {f"env.{key}": value for key, value in env.items() if value is not None}
        jaxrl.train(recipe, out=out, seed=split, overrides=overrides, progress=False)
        jax.clear_caches()  # or so many compiled programs use up the process's memory maps
    return json.loads((out / "summary.json").read_text())


def _print_means(title: str, figures: dict[str, list[float]]) -> None:
    from jaxrl.evaluation.intervals import student_t

    print(f"\n{title}, with a 95% interval over the splits")
    for name, values in figures.items():
        mean, _, high = student_t(np.array(values, float))
        each = " ".join(f"{value:.4g}" for value in np.array(values, float))
        print(f"  {name:<32} {mean:10.3f} ± {high - mean:<9.3f} {each}", flush=True)


def ppo(args: argparse.Namespace) -> None:
    """Each run has its own held-out scripts, whose luck matters more than a seed's."""
    runs = [
        _train(args, "fraud", "ppo", n, data=args.data, split_seed=n) for n in range(args.splits)
    ]
    for metric in ("return", "detection_rate", "false_alarm_rate", "money_lost", "detection_turn"):
        _print_means(
            metric, {p: [r["results"][p][metric]["mean"] for r in runs] for p in runs[0]["results"]}
        )
    gains = [run["gains"]["ppo"] for run in runs]
    _print_means(
        "PPO's gain", {other: [gain[other]["mean"] for gain in gains] for other in gains[0]}
    )


def attack(args: argparse.Namespace) -> None:
    """A new scammer learns against each analyzer on the training scripts, and is then tested."""
    lost: dict[str, list[float]] = {"teacher": [], "bc": [], "self_play": []}
    alarms: dict[str, list[float]] = {name: [] for name in lost}
    for split in range(args.splits):
        scripts = {"data": args.data, "split_seed": split}
        run = _train(args, "fraud-self-play", "self-play", split, **scripts)
        for name in lost:
            trained = {"analyzer": str(args.out / f"self-play-{split}"), "stage": name}
            target = scripts if name == "teacher" else trained
            scammer = _train(args, "fraud-scammer", f"against-{name}", split, **target)
            lost[name].append(scammer["results"]["ppo"]["money_lost"]["mean"])
            alarms[name].append(run["results"][name]["false_alarm_rate"]["mean"])
    saved = list(np.subtract(lost["bc"], lost["self_play"]))
    _print_means("Rupees lost for each scam", lost | {"bc less self_play": saved})
    _print_means("False alarms", alarms)


def detector(args: argparse.Namespace) -> None:
    """Choose by cross-validated F1 on the templates. Only --test reads the bench."""
    from jaxrl_envs.fraud import printing
    from jaxrl_envs.fraud.fitting import Fit, fit_detector
    from jaxrl_envs.fraud.reading import read_scripts
    from jaxrl_envs.fraud.scoring import score
    from jaxrl_envs.fraud.scripts import deal

    data = args.reference / "data" / "fraud"
    recorded = args.reference / "conformance" / "fraud" / "other_features.json"
    quoted = set(json.loads(recorded.read_text("utf-8"))["templates_quoted_in_bench"])
    templates = [script for script in read_scripts(data / "templates") if script.id not in quoted]
    sms = read_scripts(data / "sms_phishing_5971.csv")
    half = deal(sms, 2, seed=0)
    taught, other = ([s for s, h in zip(sms, half, strict=True) if h == n] for n in range(2))

    def f1(fit: Fit) -> float:
        (scams, caught), (benign, flagged) = (
            fit.held_out["templates"][k] for k in ("scam", "benign")
        )
        return 2 * scams * caught / (scams * (1 + caught) + benign * flagged)

    fits = {}
    for spam in (True, False):
        sources = {
            "templates": templates,
            "SMS": [s for s in taught if spam or s.category != "spam"],
        }
        for share in (0.005, 0.01, 0.02, 0.03, 0.05):
            fits[share, spam] = fit = fit_detector(sources, false_alarms=share)
            print(f"false alarms {share}, spam {spam}: C {fit.strength:g}, F1 {f1(fit):.3f}")
    choice = max(sorted(fits), key=lambda key: round(f1(fits[key]), 3))  # the strictest of equals
    fit = fits[choice]
    print(f"\nChosen: {choice}\n{printing.fit(fit.held_out, fit.left_out)}")
    if args.test:
        for title, scripts in (
            ("The other half of the SMS", other),
            ("The bench", data / "scenarios.jsonl"),
        ):
            for analyzer in (fit.detector, "rules"):
                print(f"\n{title}: {printing.scores(score(scripts, analyzer))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=("speed", "ppo", "attack", "detector"))
    parser.add_argument("reference", nargs="?", type=Path, help="the folder of real files")
    parser.add_argument("--test", action="store_true", help="score the chosen detector")
    parser.add_argument("--data", help="scripts other than the shipped ones")
    parser.add_argument("--splits", type=int, default=5, help="how many ways to hold scripts out")
    parser.add_argument("--out", type=Path, help="keep the runs here, or go on from those here")
    args = parser.parse_args()
    if args.part == "detector" and args.reference is None:
        parser.error("detector needs the reference folder")
    jaxrl.setup()
    with tempfile.TemporaryDirectory() as scratch:
        args.out = args.out or Path(scratch)
        {"speed": speed, "ppo": ppo, "attack": attack, "detector": detector}[args.part](args)


if __name__ == "__main__":
    main()

"""The jaxrl worker: `jaxrl.train`, with its metrics, checkpoints and closing evaluation."""

import numpy as np

import jaxrl

from . import examples
from .job import Job, Timing, serve


def register_matching() -> None:
    import gymnax

    from .matching_jax import Matching

    class MatchingEnv(Matching, jaxrl.Environment):
        pass

    gymnax.register(Matching.name, MatchingEnv)


def train(job: Job) -> Timing:
    if job.env["name"] == "Matching":
        register_matching()
    recipe = job.recipe or {"stages": [job.stage]}
    run = jaxrl.train(recipe, out="run", overrides=job.overrides())
    return Timing.of_summary(run.summary, job.stage)


def clone(job: Job) -> Timing:
    """The recipe `clone`, on a Parquet table whose training part is the peers' rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows, _, epochs = examples.for_job(job)
    parts = rows, examples.rows(examples.HELD_OUT, seed=3), examples.rows(examples.HELD_OUT, seed=2)
    obs, action = map(np.concatenate, zip(*parts, strict=True))
    columns = {f"x{index}": column for index, column in enumerate(obs.T)}
    day = np.repeat(np.arange(3), [len(part.action) for part in parts])
    pq.write_table(pa.table(columns | {"action": action, "day": day}), "rows.parquet")
    share = examples.HELD_OUT / len(day)
    dataset = {"path": "rows.parquet", "features": list(columns), "time": "day"}
    settings = {key: value for key, value in job.settings.items() if key != "total_steps"}
    recipe = {
        "stages": ["bc"],
        "network": job.network,
        "dataset": dataset | {"test": share, "validation": share},
        "bc": settings | {"epochs": epochs},
    }
    run = jaxrl.train(recipe, out="run", seed=job.seed, seeds=job.seeds)
    return Timing.of_summary(run.summary, "bc", "agreement")


def run(job: Job) -> Timing:
    if job.options["setup"]:
        jaxrl.setup()
    return clone(job) if job.stage == "bc" else train(job)


if __name__ == "__main__":
    serve(run)

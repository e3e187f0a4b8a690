"""`offramp experiment`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from offramp.errors import UsageError
from offramp.output import printable
from offramp_trainer.commands import needs_train_extra
from offramp_trainer.experiments import suite
from offramp_trainer.experiments.papers.budgets import BUDGETS
from offramp_trainer.jobs.runner import Workers

ExperimentName = Literal[
    "arrival-rate",
    "terminals",
    "convergence",
    "mechanisms",
    "ablation",
    "bilevel",
    "papers",
    "suite",
]
_RESULTS = Path("results")


def experiment(
    name: Annotated[ExperimentName, typer.Argument(help="`papers` runs the six before it.")],
    budget: Annotated[
        Literal["smoke", "standard", "long", "paper"],
        typer.Option(help="`smoke` only shows that it runs; `long` takes hours, `paper` days."),
    ] = "standard",
    out: Annotated[Path | None, typer.Option(help="The folder. [results/NAME]")] = None,
    policy: Annotated[list[str] | None, typer.Option(help="Another policy to compare.")] = None,
    data: Annotated[
        Path, typer.Option(envvar="OFFRAMP_DATA_DIR", help="The suite's folder of public traces.")
    ] = Path("../shared/data"),
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")
    ] = None,
) -> None:
    """Run an experiment on all cores. A stopped one resumes."""
    if name == "suite" and budget not in suite.BUDGETS:
        raise UsageError(f"the suite's budgets are {' and '.join(suite.BUDGETS)}, not {budget}")
    folder = out or (_RESULTS if name == "papers" else _RESULTS / name)
    workers = Workers((out or _RESULTS) / "cache", scheduler)
    if name == "suite":
        suite.suite(suite.BUDGETS[budget], folder, data, policy or [], workers)
    else:
        with needs_train_extra():
            from offramp_trainer.experiments.papers import plans, run

        folders = {n: folder / n for n in plans.PLANS} if name == "papers" else {str(name): folder}
        run.run(folders, BUDGETS[budget], policy or [], workers)
    print(printable(f"The reports and the CSV files are in {folder}"))

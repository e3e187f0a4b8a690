"""`offramp experiment`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from offramp.output import printable
from offramp_trainer.experiments import suite
from offramp_trainer.experiments.jobs import Workers


def experiment(
    name: Annotated[Literal["suite"], typer.Argument(help="The experiment.")],
    budget: Annotated[
        Literal["smoke", "standard"], typer.Option(help="`smoke` only shows that it runs.")
    ] = "standard",
    out: Annotated[Path | None, typer.Option(help="The folder. [results/NAME]")] = None,
    policy: Annotated[list[str] | None, typer.Option(help="Another policy to enter.")] = None,
    data: Annotated[
        Path, typer.Option(envvar="OFFRAMP_DATA_DIR", help="The folder of public traces.")
    ] = Path("../shared/data"),
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")
    ] = None,
) -> None:
    """Run an experiment on all cores. A stopped one resumes."""
    out = out or Path("results", name)
    with Workers(out / "cache", scheduler) as workers:
        suite.suite(suite.BUDGETS[budget], out, data, policy or [], workers)
    print(printable(f"The report and the CSV files are in {out}"))

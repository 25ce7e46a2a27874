from pathlib import Path
from typing import Annotated

import typer

from headrace.recipes import recipes


def train(
    source: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE|FILE.toml", help=f"A config file, or one of: {', '.join(recipes())}."
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[section.key=value ...]", help="Settings to change."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new run directory. Default: runs/NAME-TIME."),
    ] = None,
) -> None:
    """Train, and write a run directory."""
    # Imported here, so that the other commands start at once.
    from headrace.config import Config
    from headrace.loop.rundir import unused_name
    from headrace.trainer import Trainer

    config = Config.load(source, overrides or [])
    with Trainer(config, out or unused_name(Path(source).stem)) as trainer:
        metrics = trainer.fit()
        checkpoint = trainer.save()
    print(f"steps            {metrics['step']}")
    print(f"reward           {metrics['reward/mean']:.3f}")
    if "eval/reward_mean" in metrics:
        print(f"held-out reward  {metrics['eval/reward_mean']:.3f}")
    print(f"checkpoint       {checkpoint}")

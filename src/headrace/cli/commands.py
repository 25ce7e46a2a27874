"""The subcommands that train, export and diagnose."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.cli.common import AsJson, Checkpoint, MovedBase, Overrides, app, say
from headrace.core.streams import make_standard_streams_lenient
from headrace.errors import InputError
from headrace.recipes import recipes

if TYPE_CHECKING:
    from headrace.config import Config


@app.command()
def train(
    source: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE|FILE.toml",
            help=f"A config file, a run to resume, or a built-in recipe: {', '.join(recipes())}.",
        ),
    ],
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run directory. The default is runs/NAME-TIME."),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Continue the run in --out from its newest checkpoint."),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print and check the settings and the workers' placement."),
    ] = False,
) -> None:
    """Train a policy, and write a run directory."""
    if not dry_run:  # whose output is its result
        make_standard_streams_lenient()
    from headrace.checkpoint import rundir
    from headrace.checkpoint.storage import StoragePath
    from headrace.config import Config
    from headrace.telemetry.progress import held_out_summary, training_summary
    from headrace.trainer import Trainer

    if rundir.is_run(run := rundir.named(source) if resume else Path(source)):
        if not resume and source not in recipes():
            raise InputError(
                f"{source} is a run directory; add --resume to go on with it, or start a new run "
                f"from {rundir.settings_file(run)}"
            )
        if resume:
            source, out = str(rundir.settings_file(run)), out or run
    out = out and rundir.named(out)
    config = Config.load(source, overrides or [])
    if not resume:
        out = out or rundir.unused_name(Path(source).stem)
    if dry_run:
        _dry_run(config, out or Path())
        return
    with Trainer(config, out, resume=resume) as trainer:
        metrics = trainer.fit()
        checkpoint, best = trainer.save(), trainer.best
    print(f"steps            {metrics['step']}")
    if trainer.stop_reason:
        say(f"finished         {trainer.stop_reason}\n")
    for label, value in (training_summary(metrics) | held_out_summary(metrics)).items():
        say(f"{label:<16} {value}\n")
    if (report := trainer.out / "report.html").exists():
        print(f"report           {report}")
    if best:
        print(f"best             {StoragePath(str(best))}")
    print(f"checkpoint       {StoragePath(str(checkpoint))}")


def _dry_run(config: "Config", out: Path) -> None:
    """Print the settings, with the placement in comments so that the output is a valid config."""
    from headrace.config.root import resolved, to_toml
    from headrace.preflight.job import examine

    config = resolved(config)
    say(to_toml(config))
    preflight = examine(config, out.absolute(), thorough=False)
    if preflight.plan:
        say("".join(f"\n# {line}" for line in ["placement", *preflight.plan.lines()]) + "\n")
    for note in preflight.notes():
        print(f"note: {note}", file=sys.stderr)
    preflight.checklist.require()


@app.command()
def doctor(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[RECIPE|FILE.toml]", help="A job to check, if any."),
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check for problems that would make a run fail.

    Without a recipe or a file, only this machine is checked.
    """
    from headrace.config import Config
    from headrace.config.root import resolved
    from headrace.preflight.job import check_machine, examine

    if source is None:
        checklist = check_machine()
    else:
        config = resolved(Config.load(source, overrides or []))
        checklist = examine(config, Path("runs").absolute(), thorough=True).checklist
    failed, warned = (len(checklist.having(status)) for status in ("fail", "warn"))
    if as_json:
        print(json.dumps({"checks": [asdict(check) for check in checklist.checks]}, indent=2))
    else:
        say("".join(f"{check}\n" for check in checklist.checks))
        summary = f"{failed} failed, {warned} warned" if failed or warned else "no problem found"
        say(f"\n{summary}\n")
    raise typer.Exit(2 if failed else 0)


@app.command()
def why(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN_DIR|RAY_LOG_DIR|LOG_FILE|-]",
            help="What to read; - is standard input. The default is the latest Ray session's logs.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say why a run, or any other job, failed."""
    from headrace.diagnose import why as logs

    if source is None and sys.stdin and not sys.stdin.isatty():
        print("note: this reads the latest Ray session; - reads standard input", file=sys.stderr)

    failure = logs.why(source)
    say(failure.to_json() if as_json else f"{failure}\n")


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND [ARG ...]", help="The job to run.")
    ],
    hang_after: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="End the job after this long with no output and no work. Without it, a hang is "
            "reported after 600 seconds, and the job is left running.",
        ),
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the failure record here, as JSON.")
    ] = None,
) -> None:
    """Run any job unchanged, and say why it died or hung.

    It exits with the command's status, or with 1 if it ended a hang.
    """
    if sys.platform == "win32":
        raise InputError("watch does not run on Windows; use WSL, or give a log to headrace why")
    from headrace.watch import run

    raise typer.Exit(run.watch(command, hang_after, record and record.expanduser()))


@app.command()
def export(
    path: Checkpoint,
    destination: Annotated[
        Path,
        typer.Argument(metavar="DEST", help="A new folder to write to, or with --episodes a file."),
    ],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the LoRA adapter, without merging it.")
    ] = False,
    base: MovedBase = None,
    episodes: Annotated[
        bool,
        typer.Option("--episodes", help="Write the run's correct episodes as JSONL rows for SFT."),
    ] = False,
    min_reward: Annotated[
        float | None,
        typer.Option(help="With --episodes, take those with at least this reward instead."),
    ] = None,
    onnx: Annotated[
        bool, typer.Option("--onnx", help="Write a Gymnasium policy, as DEST/policy.onnx.")
    ] = False,
) -> None:
    """Export a language model, a run's episodes for SFT, or a Gymnasium policy as ONNX."""
    from headrace.checkpoint.manifest import find_checkpoint
    from headrace.checkpoint.rundir import local_path
    from headrace.llm import export as exporting
    from headrace.llm.episode_export import export_episodes
    from headrace.workloads import require_versions

    destination = local_path(destination, "DEST", "export to a folder, and then upload that")
    if onnx:
        if adapter or base or episodes or min_reward is not None:
            raise InputError("--onnx is for a Gymnasium policy, and takes no other option")
        _export_onnx(path, destination)
        return
    if episodes and (adapter or base):
        raise InputError("--adapter and --base are for a model; leave them out with --episodes")
    if episodes:
        counts = export_episodes(Path(path).expanduser(), destination, min_reward)
        print(f"episodes  {counts}\nexported  {destination}")
        return
    if min_reward is not None:
        raise InputError("--min-reward chooses episodes; add --episodes")
    saved = find_checkpoint(path)
    require_versions(["torch", "transformers", "huggingface-hub", "peft"], by="export")
    exporting.export(saved, destination, adapter=adapter, base=base)
    print(f"checkpoint  {saved.folder}\nexported    {destination}")


def _export_onnx(path: str, destination: Path) -> None:
    from headrace.checkpoint.manifest import find_checkpoint
    from headrace.workloads import require_versions

    if find_checkpoint(path).is_llm:
        raise InputError("--onnx is for a Gymnasium policy; leave it out for a language model")
    require_versions(["torch"], by="export")
    from headrace.gym.onnx_export import export_onnx
    from headrace.gym.saved import read_policy

    file, signature = export_onnx(saved := read_policy(path), destination)
    rows = {"checkpoint": saved.where, "exported": file, **signature}
    say("".join(f"{label:<11} {text}\n" for label, text in rows.items()))

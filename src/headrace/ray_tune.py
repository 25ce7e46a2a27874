"""Running a config as a Ray Tune trial."""

import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headrace.config import Config
from headrace.config.root import changed, resolved
from headrace.errors import InputError


def trainable(config: Config) -> Callable[[dict[str, Any]], None]:
    """Return a trainable for `tune.Tuner`, whose `param_space` holds the settings to change.

    Their names may be nested or dotted. Each trial reserves what its settings need, reports every
    step's metrics, and ends with a checkpoint that `load_policy` reads. A trial that Tune starts
    again goes on from its last checkpoint.
    """
    try:
        from ray import tune
    except ImportError as error:
        raise InputError(f"Ray Tune is not installed ({error}); install headrace[tune]") from None
    base = resolved(config)  # a trial has another working directory
    home = socket.gethostname()

    def resources(settings: Mapping[str, Any]) -> Any:
        from headrace.runtime.placement import trial_bundles

        return tune.PlacementGroupFactory(trial_bundles(changed(base, settings)))

    def headrace(settings: dict[str, Any]) -> None:
        from headrace.runtime.placement import in_own_bundles

        with in_own_bundles():
            _run_trial(base, changed(base, settings), home)

    with_resources: Callable[[dict[str, Any]], None] = tune.with_resources(headrace, resources)
    return with_resources


def _run_trial(base: Config, config: Config, home: str) -> None:
    """Train one trial. `home` is the host on which the settings' paths were resolved."""
    from ray import tune

    from headrace.checkpoint.manager import folder_of
    from headrace.checkpoint.manifest import steps_in
    from headrace.trainer import Trainer

    context = tune.get_context()
    trial_id, folder = context.get_trial_id(), _trial_folder(context)
    if (shared := config.checkpoint.dir) and shared == base.checkpoint.dir:
        config = changed(config, {"checkpoint.dir": f"{shared.rstrip('/')}/{trial_id}"})
    # Another experiment may have used the same folder names, and its run is not this trial's.
    out, mark = folder / "run", folder / f".headrace-{trial_id}"
    if not out.exists():
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()
    try:
        trainer = Trainer(config, out, resume=mark.exists())
    except InputError as error:
        if (node := socket.gethostname()) == home:
            raise
        raise InputError(
            f"{error}\nThis trial runs on {node}, which needs the data, code and model files that "
            f"the settings name, at the same paths as on {home}."
        ) from None
    with trainer:
        was_finished = trainer.stop_reason or config.steps in steps_in(folder_of(config, out))
        is_last = False
        while not is_last:  # a restart may return to an earlier step
            metrics = trainer.fit() if was_finished else trainer.step()
            is_last = bool(was_finished or trainer.stop_reason) or metrics["step"] >= config.steps
            saved = tune.Checkpoint(str(trainer.save())) if is_last else None
            tune.report(metrics, checkpoint=saved)


def _trial_folder(context: Any) -> Path:
    """Return the trial's folder in Tune's storage, or on this node if that storage is at a URL."""
    storage = context.get_storage()
    if storage.storage_filesystem.type_name != "local":
        return Path(context.get_trial_dir())
    if not Path(storage.experiment_fs_path).is_dir():
        raise InputError(
            f"this trial runs on {socket.gethostname()}, which does not see Tune's folder "
            f"{storage.experiment_fs_path}; set RunConfig(storage_path=...) to a folder that every "
            "node shares, or to a URL"
        )
    return Path(storage.trial_fs_path)

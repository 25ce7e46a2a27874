"""`headrace eval`."""

import json

from headrace.cli.common import AsJson, Checkpoint, Overrides, app


@app.command("eval")
def evaluate(path: Checkpoint, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Evaluate a checkpoint.

    Overrides, such as eval.episodes=100, change the evaluation's settings.
    """
    from headrace.evaluate import score
    from headrace.telemetry.jsonl import finite

    checkpoint, metrics = score(path, overrides or [])
    if as_json:
        print(json.dumps({"checkpoint": str(checkpoint), **finite(metrics)}))
        return
    print(f"{'checkpoint':<16} {checkpoint}")
    for name, value in metrics.items():
        label = name.removeprefix("eval/").replace("_", " ")
        if f"{name}_low" in metrics:
            low, high = metrics[f"{name}_low"], metrics[f"{name}_high"]
            print(f"{label:<16} {value:.3f}  (95%: {low:.3f} to {high:.3f})")
        elif not name.endswith(("_low", "_high")) or name.rpartition("_")[0] not in metrics:
            print(f"{label:<16} {value:g}")

"""A run's metrics, as the learning verdict needs them."""

from headrace.analysis.health import Health


class History(Health):
    """Takes each line of `metrics.jsonl`, in order, through `add`."""

"""Whether a run is learning, and if not, why."""

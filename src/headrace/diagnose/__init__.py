"""Why a run failed. Loads neither torch nor Ray."""

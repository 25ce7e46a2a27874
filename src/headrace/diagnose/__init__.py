"""Why a run failed, from exceptions and logs. Importing it loads neither torch nor Ray."""

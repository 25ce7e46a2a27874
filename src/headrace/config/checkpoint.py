from pydantic import Field

from headrace.config.section import Section


class CheckpointConfig(Section):
    every: int = Field(10, ge=0)
    """Steps between checkpoints; 0 leaves only the final one."""
    keep: int = Field(2, ge=1)
    """How many of the newest checkpoints stay on disk."""

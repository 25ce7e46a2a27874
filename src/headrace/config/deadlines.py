from pydantic import Field

from headrace.config.section import Section


class DeadlinesConfig(Section):
    warn_s: float = Field(60, gt=0)
    """Seconds without progress before a warning with stacks; at most half of the deadline."""
    start_s: float = Field(900, gt=0)
    """Seconds without progress in which a worker may load or close. Moving data is progress."""
    rollout_s: float = Field(600, gt=0)
    """The same while generating. A token is progress."""
    train_s: float = Field(600, gt=0)
    """The same while training. A layer's forward or backward pass is progress."""
    sync_s: float = Field(600, gt=0)
    """The same while weights are sent and received. A tensor is progress."""
    checkpoint_s: float = Field(900, gt=0)
    """The same while saving. Writing is progress."""

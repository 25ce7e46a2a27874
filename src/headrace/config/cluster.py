from pydantic import Field

from headrace.config.section import Section


class ClusterConfig(Section):
    address: str | None = Field(None, min_length=1)
    """`auto` or `host:port`. Unset: the Ray that the caller started, or else an embedded one."""
    start_timeout_s: float = Field(120, gt=0)
    """How long to wait for Ray to find room for the workers."""

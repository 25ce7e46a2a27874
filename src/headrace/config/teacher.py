"""The settings of the teacher's workers, for distillation."""

from pydantic import Field

from headrace.config.section import Section


class TeacherConfig(Section):
    """`[teacher]`: where `llm.teacher` runs."""

    workers: int = Field(0, ge=0)
    """The number of Ray actors that each hold the teacher, and score groups as they finish. With 0,
    the teacher shares the learner's processes and devices.
    """
    gpus_per_worker: float = Field(0, ge=0, le=1)
    """The GPUs of each of those actors: 0 for the CPU, 1 for a GPU, or a fraction to share one."""

"""The settings of the built-in `judge` reward, and the limits on calls to rewards."""

from headrace.config.section import Section


class JudgeConfig(Section):
    """`[llm.judge]`: the model that the built-in `judge` reward asks."""

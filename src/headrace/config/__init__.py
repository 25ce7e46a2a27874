"""Settings: pydantic models, one file a section."""

from headrace.config.root import Config

__all__ = ["Config"]

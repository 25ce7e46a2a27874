"""Ready configs, run by name."""

from pathlib import Path


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}

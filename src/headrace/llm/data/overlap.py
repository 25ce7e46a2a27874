"""Finding held-out prompts that are also in the training data."""

from collections.abc import Iterable, Iterator

from headrace.checks.check import Check
from headrace.llm.data.dataset import Dataset


def overlaps(train: Dataset, held_out: Iterable[Dataset]) -> Iterator[Check]:
    """Yield a warning for each held-out set that shares prompts with the training data."""
    for rows in held_out:
        if not (shared := set(rows.prompt_hashes).intersection(train.prompt_hashes)):
            continue
        seen = [index for index, key in enumerate(rows.prompt_hashes) if key in shared]
        twin = train.prompt_hashes.index(rows.prompt_hashes[seen[0]])
        what = "prompts" if rows.keys.needs_prompt else "rows"
        found = (
            f"{len(seen):,} of {len(rows):,} held-out {what} are also in the training data, such "
            f"as {rows.where(seen[0])}, which repeats {train.where(twin)}"
        )
        yield Check(
            "data",
            "warn",
            found,
            "remove them from one of the two, since a memorised answer counts as correct",
        )

"""Finding `llm.teacher`, and checking that it can score the student's tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from headrace.checkpoint.manifest import find_checkpoint
from headrace.errors import InputError
from headrace.llm.model.export_files import base_model
from headrace.llm.model.loading import ModelInfo, ModelSource

_SAMPLE = "The 1234 quick foxes don't jump:\n\n    x += 1  # naïve, 你好"


@dataclass(frozen=True)
class Teacher:
    """Where the teacher's weights are."""

    source: ModelSource
    adapter_in: Path | None = None
    """A checkpoint whose LoRA adapter is to be merged into that model."""
    version: str | None = None
    """Its commit on the hub, or the name of its checkpoint in a run."""


def find_teacher(name: str, version: str | None) -> tuple[Teacher, ModelInfo]:
    """`version` is the one that a resumed run began with."""
    with _as_the_teachers():
        if "://" in name:
            raise InputError(f"{name} is a URL; export that checkpoint, and name the folder")
        if not Path(name).is_dir() or Path(name, "config.json").exists():
            info = ModelSource(name, version).pinned().info()
            return Teacher(info.source, version=info.source.revision), info
        folder = _checkpoint_in(name, version)
        has_adapter = (folder / "adapter").is_dir()
        source = base_model(folder, None, {}) if has_adapter else ModelSource(str(folder / "model"))
        info = source.pinned().info()
        return Teacher(info.source, folder if has_adapter else None, folder.name), info


def _checkpoint_in(name: str, version: str | None) -> Path:
    """The teacher's own run may have gone on since the student's began."""
    saved = find_checkpoint(name)
    if not (saved.is_llm and (newest := saved.folder.local)):
        raise InputError(f"{saved.folder} is not a language model on a disk; export it")
    folder = newest.absolute().with_name(version) if version else newest.absolute()
    if not folder.is_dir():
        raise InputError(
            f"this run's teacher was {folder}, which is gone; to go on with the newest weights "
            f"instead, set llm.teacher={newest}"
        )
    return folder


def require_same_tokens(student: ModelInfo, teacher: ModelInfo, name: str) -> None:
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    differing = sorted(t for t in ours.keys() | theirs.keys() if ours.get(t) != theirs.get(t))
    split = [
        m.tokenizer(_SAMPLE, add_special_tokens=False)["input_ids"] for m in (student, teacher)
    ]
    if differing:
        token = differing[0]
        ids = [f"the id {ids[token]}" if token in ids else "no id" for ids in (ours, theirs)]
        found = f"{len(differing):,} tokens differ: {token!r} has {ids[0]} in the student"
        found += f", and {ids[1]} in the teacher"
    elif split[0] != split[1]:
        found = "they split the same text into different tokens"
    else:
        return
    raise InputError(
        f"llm.teacher: {name} has another tokenizer than llm.model, so it cannot score the "
        f"student's tokens ({found}); choose a teacher of the student's own family, or train on "
        "the teacher's answers with llm.algorithm=sft"
    )


def require_room(teacher: ModelInfo, tokens: int) -> None:
    if teacher.context and teacher.context < tokens:
        raise InputError(
            f"llm.teacher: its context has {teacher.context} tokens, and an episode may have "
            f"{tokens}; lower llm.max_new_tokens, llm.max_prompt_tokens or llm.max_episode_tokens"
        )


@contextmanager
def _as_the_teachers() -> Iterator[None]:
    """The errors of loading a model name `llm.model`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"llm.teacher: {str(error).removeprefix('llm.model: ')}") from None

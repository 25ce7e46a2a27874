"""The data types of the language-model workload."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from headrace.diagnose.failure import Cause

Row = dict[str, Any]
Message = dict[str, Any]
FinishReason = Literal["stop", "length"]
SCORED_LOGPROBS = "scored_logprobs"
"""In `Turn.arrays`: the teacher's logprobs, or for a held-out demonstration the learner's."""


class Sampling(NamedTuple):
    """The settings that turn logits into the distribution from which tokens are sampled."""

    temperature: float
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True)
class Request:
    """A request to an engine for `samples` completions of one prompt."""

    prompt: list[int]
    samples: int
    max_new_tokens: int
    temperature: float
    """0 means greedy decoding."""
    seed: tuple[int, ...]
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()
    """Strings that end its completions, besides the run's own."""


@dataclass
class Completion:
    """Sampled tokens, including the stop token. The three lists have an entry for each token."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """The version of the weights that sampled each token."""
    finish_reason: FinishReason | None = None
    entropy: float | None = None
    """The sum over the tokens. None if the engine does not see the full distribution."""
    cached_tokens: int = field(default=0, compare=False)
    """The tokens of its prompt that the engine had computed already, for another completion."""


@dataclass(frozen=True)
class PromptTask:
    """One prompt to sample a group of episodes from. It is the payload of a `Task`."""

    request: Request
    row: Row
    messages: list[Message]
    max_episode_tokens: int
    """The most tokens that an episode's context and its next completion may have together."""
    is_evaluation: bool = False
    """Whether its environments get `eval.env_config`."""
    is_scored: bool = True
    """If false, no reward or environment is called, and the group's payload is one reply's text."""
    source: str = ""
    """The source whose rewards, environment or agent it has. It is "" for those of `[llm]`."""


@dataclass(frozen=True)
class RewardResult:
    """What one reward gave one episode. A reward that returns a number gives only `score`."""

    score: float
    correct: bool | None = None
    """Whether the answer is right, whatever its score. None if the reward does not say."""
    reason: str | None = None
    numbers: dict[str, float] = field(default_factory=dict)
    """The reward's own measurements. They are logged, and never trained on."""


@dataclass
class Turn:
    """One completion, with the exact tokens that it was sampled from."""

    context: list[int]
    completion: Completion
    text: str = ""
    reward: float = 0.0
    """The environment's reward for this turn."""
    arrays: dict[str, Sequence[float]] = field(default_factory=dict)
    """Named values, one for each completion token. They reach the loss as `LossInputs.arrays`."""
    is_malformed: bool = False
    """Whether the model began a tool call that could not be parsed."""


@dataclass
class Trajectory:
    """One episode: its turns and its rewards. The payload of a `Group` is a list of these."""

    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    prompt_messages: int = 0
    """How many of the messages make up the prompt."""
    finish_reason: FinishReason | None = None
    """Is "length" if any turn was truncated, or if the episode ran out of tokens or time."""
    scores: dict[str, RewardResult | Cause | None] = field(default_factory=dict)
    """What each reward function, and the environment, gave the episode."""
    reward: float | None = None
    """The weighted sum of the scores, or None if one of them failed."""
    advantage: float | None = None
    """Set by the algorithm. None leaves the episode out of the loss and of its denominator."""
    answer: str | None = None
    """The text to score, where that is not the last turn's as it was sampled."""
    side_calls: list[list[Message]] = field(default_factory=list)
    """For each of an agent's calls that `messages` does not hold, its last two messages."""
    tools: list[dict[str, Any]] | None = None
    """The tools that an agent offered in its last call. None for any other episode."""

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return sum(len(turn.completion.tokens) for turn in self.turns)

    @property
    def last_text(self) -> str:
        if self.answer is not None:
            return self.answer
        return self.turns[-1].text if self.turns else ""

    @property
    def has_failed(self) -> bool:
        return any(isinstance(score, Cause) for score in self.scores.values())

    def add_turn(self, turn: Turn) -> None:
        self.turns.append(turn)
        self.messages.append({"role": "assistant", "content": turn.text})
        if self.finish_reason != "length":
            self.finish_reason = turn.completion.finish_reason

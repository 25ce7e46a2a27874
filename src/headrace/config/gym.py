"""The settings for training on a Gymnasium environment."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from headrace.config.objects import Arguments, Code, Codes
from headrace.config.section import Section


class GymConfig(Section):
    """`[gym]`: the environment, the networks and PPO's hyperparameters."""

    env: Code
    """The environment: a Gymnasium id, `file.py:Class`, `module:Class`, or a Python class or
    factory. It may also create a PettingZoo game, which is then learnt by self-play.
    """
    env_config: Arguments = Field(default_factory=dict)
    """Keyword arguments for the environment. If its first parameter is named `config`, as in RLlib,
    it gets them as one dict.
    """
    wrappers: Codes = Field(default_factory=list)
    """Functions or classes that each take an environment and return one, from the innermost to the
    outermost: `file.py:NAME`, `gymnasium.wrappers:NAME`, or Python objects.
    """
    envs_per_worker: int = Field(16, ge=1)
    """The number of environments that each rollout worker steps together."""
    native_vector: bool = True
    """If true, the environment's own vectorised implementation is used, where it has one."""
    batch_size: int = Field(2048, ge=1)
    """The least number of environment steps that are collected for one training step."""
    batch_mode: Literal["truncate_episodes", "complete_episodes"] = "truncate_episodes"
    """`truncate_episodes` cuts episodes where the batch is full. `complete_episodes` plays them to
    their end.
    """
    minibatch_size: int = Field(512, ge=1)
    """The number of environment steps in one optimizer update. The batch is split into equal parts
    of about this size.
    """
    epochs: int = Field(4, ge=1)
    """The number of passes over each batch."""
    hidden: list[Annotated[int, Field(ge=1)]] = Field(default_factory=lambda: [64, 64])
    """The widths of the hidden layers of the policy network, and of the separate value network."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """The activation function between the hidden layers: `tanh`, `relu`, `elu` or `silu`."""
    recurrent: Literal["lstm", "gru"] | None = None
    """Gives the policy and the value network each a memory, `lstm` or `gru`, which is as wide as
    the first hidden layer.
    """
    sequence_length: int = Field(64, ge=1)
    """With `recurrent`: the most steps through which a gradient goes back in time."""
    model: Code | None = None
    """Your own `nn.Module`, in place of the built-in networks: `file.py:Class`, or a Python class
    or factory.
    """
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount factor."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """The lambda of generalised advantage estimation (GAE). With 0, an advantage relies on the
    value network after one step. With 1, it relies only on the rewards.
    """
    clip: float = Field(0.2, gt=0, lt=1)
    """PPO's clip range. The ratio of an action's probability to its probability at the start of the
    training step is clipped to 1 ± this.
    """
    entropy_coef: float = Field(0.0, ge=0)
    """The weight of the entropy bonus in the loss."""
    value_coef: float = Field(0.5, ge=0)
    """The weight of the value network's squared error in the loss."""
    target_kl: float | None = Field(None, gt=0)
    """If set, a training step's updates end early once a minibatch's approximate KL divergence
    exceeds 1.5 times this.
    """
    normalize_advantages: bool = True
    """If true, advantages are scaled to a mean of 0 and a standard deviation of 1 over the batch.
    """
    normalize_observations: bool = False
    """If true, observations other than images are normalised by their running mean and standard
    deviation, which are saved with the policy.
    """
    normalize_rewards: bool = False
    """If true, rewards are divided by the running standard deviation of the discounted return.
    Metrics still show the true rewards.
    """
    past_versions: int = Field(16, ge=0)
    """For a PettingZoo game: the most past versions that are kept as opponents, for half of the
    training games. With 0, the policy plays only its current self.
    """

    @field_validator("recurrent", mode="before")
    @classmethod
    def _names_its_kind(cls, value: Any) -> Any:
        if value is True:
            raise ValueError('should be "lstm" or "gru"')
        return None if value is False else value

    @model_validator(mode="after")
    def _memory_is_for_the_built_in_networks(self) -> Self:
        if self.recurrent and self.model:
            raise ValueError("recurrent is for the built-in networks; set it or model, not both")
        return self

from typing import Annotated, Literal

from pydantic import Field

from headrace.config.objects import Arguments, Code
from headrace.config.section import Section


class GymConfig(Section):
    env: Code
    """A Gymnasium id, `file.py:Class`, `module:Class`, or a Python class or factory."""
    env_config: Arguments = Field(default_factory=dict)
    """Keyword arguments for it; or one dict, if its first parameter is RLlib's `config`."""
    envs_per_worker: int = Field(16, ge=1)
    """Environments that each rollout worker steps together."""
    native_vector: bool = True
    """Use the environment's own vector form, if it has one."""
    batch_size: int = Field(2048, ge=1)
    """Environment steps in a training step, at least."""
    batch_mode: Literal["truncate_episodes", "complete_episodes"] = "truncate_episodes"
    """Cut episodes where a batch is full, or play them to their end."""
    minibatch_size: int = Field(512, ge=1)
    """Environment steps in an update, as nearly as equal parts allow."""
    epochs: int = Field(4, ge=1)
    """Passes over each batch."""
    hidden: list[Annotated[int, Field(ge=1)]] = Field(default_factory=lambda: [64, 64])
    """Layer widths of the policy network, and of the separate value network."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """Between those layers."""
    model: Code | None = None
    """Your own `nn.Module` in their place: `file.py:Class`, or a Python class or factory."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """0 trusts the value network after one step; 1 trusts only the rewards."""
    clip: float = Field(0.2, gt=0, lt=1)
    """The ratio to the policy at the step's start is clipped to 1 ± this."""
    entropy_coef: float = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    value_coef: float = Field(0.5, ge=0)
    """Weight of the value network's squared error."""
    target_kl: float | None = Field(None, gt=0)
    """End a step's updates once a minibatch's approximate KL passes 1.5 times this."""
    normalize_advantages: bool = True
    """To mean 0 and deviation 1 over the batch."""
    normalize_observations: bool = False
    """By their running mean and deviation, which are saved with the policy. Not images."""
    normalize_rewards: bool = False
    """By the running deviation of the discounted return. Metrics keep the true rewards."""

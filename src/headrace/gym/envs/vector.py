"""Steps many environments as one, and gives the same transitions in every autoreset mode."""

import operator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from headrace.gym.envs.actions import ActionCodec
from headrace.gym.envs.base import Envs, VectorStep, as_number, called
from headrace.gym.envs.codec import MASK_KEY, SpaceCodec
from headrace.gym.envs.factory import Env, mask_method, read_mask
from headrace.gym.envs.infos import numbers_in, row_of
from headrace.gym.envs.seeding import layers
from headrace.gym.envs.spaces import Array
from headrace.watchdog import heartbeat

_MAX_ACTION_VALUES_SHOWN = 12  # in a failure's message


def _action_template(actions: ActionCodec) -> str:
    values = ["%.8g"] * min(len(actions.choices) + actions.continuous, _MAX_ACTION_VALUES_SHOWN)
    return values[0] if actions.space.shape == () else f"[{', '.join(values)}]"


class SerialEnvs(Envs):
    """Single environments, stepped one after another.

    This is faster than `SyncVectorEnv`, and it tells the watchdog which environment is running, so
    that a crash or a hang can name it.
    """

    def __init__(self, codec: SpaceCodec, envs: list[Env]) -> None:
        super().__init__(codec, len(envs), envs)
        self._envs = envs
        self._latest: list[Any] = [None] * len(envs)
        self._masks: list[Any] = [None] * len(envs)
        self._templates: list[bytes] = []

    def reset(self, seed: int | None = None) -> None:
        self._seed = self._seed if seed is None else seed
        action = _action_template(self.codec.actions)
        names = map(self.name, range(self.count))
        self._templates = [f"{name} was last given the action {action}".encode() for name in names]
        for index, env in enumerate(self._envs):
            heartbeat.set_context(f"{self.name(index)} was being reset")
            self._store(index, *env.reset(seed=None if seed is None else seed + index))
            if self.on_frame:
                self.on_frame(env)
        self._gather()

    def step(self, actions: Array, active: Array) -> VectorStep:
        rewards = [0.0] * self.count
        terminated, truncated = np.zeros((2, self.count), bool)
        final_obs, ended = {}, {}
        given = self.codec.actions.to_envs(actions)
        contexts = self._contexts(actions, given)
        for index in active.nonzero()[0].tolist():
            env = self._envs[index]
            heartbeat.set_plain_context(contexts[index])
            observation, reward, is_over, timed_out, info = env.step(given[index])
            rewards[index] = reward if isinstance(reward, float) else as_number(reward)
            if self.on_frame:
                self.on_frame(env)
            if is_over or timed_out:
                terminated[index], truncated[index] = is_over, not is_over
                ended[index] = numbers_in(info)
                if not is_over:
                    final_obs[index] = self.codec.stack([observation])
                observation, info = env.reset()
            self._latest[index] = observation
            if self.codec.mask_source:
                self._store(index, observation, info)
        self._gather()
        return VectorStep(active, np.array(rewards), terminated, truncated, final_obs, ended)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [called(env.get_wrapper_attr(name), args, kwargs) for env in self._envs]

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _contexts(self, actions: Array, given: Any) -> list[bytes]:
        """Word each action for a failure's message. NumPy's own printing outlasts many a step."""
        if self.codec.actions.is_nested:
            leaves = [leaf.to_env(actions) for leaf in self.codec.actions.leaves]
            given = np.hstack([leaf.reshape(self.count, -1) for leaf in leaves])
        if isinstance(given, np.ndarray):
            given = map(tuple, given.reshape(self.count, -1)[:, :_MAX_ACTION_VALUES_SHOWN].tolist())
        return list(map(operator.mod, self._templates, given))

    def _store(self, index: int, observation: Any, info: dict[str, Any]) -> None:
        self._latest[index] = observation
        if source := self.codec.mask_source:
            self._masks[index] = read_mask(self._envs[index], source, observation, info)

    def _gather(self) -> None:
        heartbeat.set_plain_context(b"")
        self.observations = self.codec.stack(self._latest)
        if self.codec.mask_source:
            self.masks = self.codec.actions.stack_masks(self._masks)


class VectorEnvs(Envs):
    """An adapter for a Gymnasium `VectorEnv`, in any of its autoreset modes."""

    def __init__(self, codec: SpaceCodec, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(codec, env.num_envs, [env])
        self._env = env
        self._mid_step = False
        # Environments of one class share their metadata, so the attribute is the one to trust.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._mask_method = mask_method(env) if codec.mask_source == "method" else None
        self._all, self._none = np.ones(self.count, bool), np.zeros(self.count, bool)

    def reset(self, seed: int | None = None) -> None:
        self._seed = self._seed if seed is None else seed
        self.live = self._all
        self._store(*self._env.reset(seed=seed))

    def step(self, actions: Array, active: Array) -> VectorStep:
        given, self._mid_step = self.codec.actions.to_env(actions), True
        try:
            observations, rewards, terminated, truncated, info = self._env.step(given)
        except Exception as error:
            for index in self._failed_indices():
                action = row_of(given, index)
                error.add_note(f"{self.name(index)} was last given the action {action}")
            raise
        self._mid_step = False
        heartbeat.beat()
        if self.on_frame:
            self.on_frame(self._env)
        self._store(observations, info)
        valid, is_over = self.live & active, terminated | truncated
        rewards = np.where(valid, rewards, 0)
        if not (over := is_over.nonzero()[0].tolist()):
            self.live = self._all
            return VectorStep(valid, rewards, self._none, self._none, {}, {})
        terminated, truncated = terminated & valid, truncated & valid & ~terminated
        same_step = self._mode is AutoresetMode.SAME_STEP
        final_obs = {
            index: self.codec.stack([info["final_obs"][index]])
            if same_step
            else [leaf[index : index + 1] for leaf in self.observations]
            for index in truncated.nonzero()[0].tolist()
        }
        ended = {index: numbers_in(self._last_info(info, index)) for index in over if valid[index]}
        if self._mode is AutoresetMode.NEXT_STEP:
            self.live = ~is_over
        elif not same_step:
            self._store(*self._env.reset(options={"reset_mask": is_over}))
        return VectorStep(valid, rewards, terminated, truncated, final_obs, ended)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        inner: Any = self._env.unwrapped
        owner = next((layer for layer in layers(self._env) if hasattr(layer, name)), None)
        if isinstance(owner, VectorEnv):
            return [called(getattr(owner, name), args, kwargs)]
        if not hasattr(inner, "call"):
            raise AttributeError(
                f"{type(inner).__name__} has no attribute {name!r}; if it is an id's vector form, "
                "set gym.native_vector=false"
            )
        # An AsyncVectorEnv ends the processes of environments that raise.
        if not all(inner.call("has_wrapper_attr", name)):
            raise AttributeError(f"the environment has no attribute {name!r}")
        return list(inner.call(name, *args, **kwargs))

    def close(self) -> None:
        inner: Any = self._env.unwrapped
        if self._mid_step and hasattr(inner, "processes"):
            # AsyncVectorEnv.close would wait for ever on a stuck process, or fail on a dead one.
            for process in inner.processes:
                process.kill()
            inner.closed = True
        self._env.close()

    def _last_info(self, info: dict[str, Any], index: int) -> dict[str, Any]:
        own: dict[str, Any] = row_of(info, index) if info else {}
        if self._mode is not AutoresetMode.SAME_STEP:
            return own
        # The rest is the next episode's, but for what the vector's own wrapper recorded.
        return {key: own[key] for key in own if key == "episode"} | (own.get("final_info") or {})

    def _store(self, observations: Any, info: dict[str, Any]) -> None:
        codec = self.codec
        self.observations = codec.split(observations)
        if self._mask_method:
            self.masks = codec.actions.stack_masks(self._mask_method())
        elif codec.mask_source == "observation":
            masks = observations[MASK_KEY]
            if not isinstance(masks, np.ndarray):
                masks = [row_of(masks, index) for index in range(self.count)]
            self.masks = codec.actions.stack_masks(masks)
        elif codec.mask_source:
            # The info covers only the environments that were just stepped or reset.
            given = info.get(f"_{MASK_KEY}", self._all).nonzero()[0]
            masks = np.ones((self.count, codec.actions.options), bool)
            masks = masks if self.masks is None else self.masks.copy()
            masks[given] = codec.actions.stack_masks([row_of(info[MASK_KEY], i) for i in given])
            self.masks = masks

    def _failed_indices(self) -> list[int]:
        """Return the environments of an `AsyncVectorEnv` whose process has died or raised."""
        inner: Any = self._env.unwrapped
        processes, pipes = getattr(inner, "processes", ()), getattr(inner, "parent_pipes", ())
        return [
            index
            for index, (process, pipe) in enumerate(zip(processes, pipes, strict=False))
            if pipe is None or process.join(0.02) or process.exitcode  # `join` only waits
        ]

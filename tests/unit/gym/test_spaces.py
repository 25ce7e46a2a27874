"""Actions, masks and images, as the network and the environment each see them."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.envs.infos import numbers_in
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec

TWO, LARGEST = spaces.Discrete(2), np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        (spaces.Box(100, 1000, (1,)), [100, 100, 550, 775, 1000]),
        (spaces.Box(0, 1e-3, (1,), np.float64), [0, 0, 5e-4, 7.5e-4, 1e-3]),
        (spaces.Box(0, 8, (1,), np.uint8), [0, 0, 4, 6, 8]),
        (spaces.Box(5, 5, (1,)), [5] * 5),
        (spaces.Box(100, np.inf, (1,)), [100, 100, 101, 101.5, 104]),
        (spaces.Box(-np.inf, -7, (1,)), [-11, -9, -8, -7.5, -7]),
        (spaces.Box(-np.inf, np.inf, (1,)), [-3, -1, 0, 0.5, 3]),
        (spaces.Box(-LARGEST, LARGEST, (1,)), [-3, -1, 0, 0.5, 3]),
        (spaces.Box(-np.inf, np.inf, (1,), np.int32), [-3, -1, 0, 0, 3]),
    ],
    ids=str,
)
def test_a_box_is_rescaled_to_its_bounds(box, expected):
    samples = np.array([[-3], [-1], [0], [0.5], [3]], np.float32)
    given = SpaceCodec(TWO, box, None).actions.to_env(samples)
    assert (given.dtype, given[:, 0].tolist()) == (box.dtype, pytest.approx(expected))
    old = SpaceCodec(TWO, box, None, revision=1).actions.to_env(samples)
    assert old[2, 0] == np.clip(0, box.low, box.high)


def test_a_nested_action_has_its_discrete_columns_first():
    inner = spaces.Dict(a=spaces.Discrete(3, start=5), b=spaces.MultiBinary(2))
    actions = SpaceCodec(TWO, spaces.Tuple([spaces.Box(0, 4, (2,)), inner]), None).actions
    ((amount, chosen),) = actions.to_envs(np.array([[2, 0, 1, -1, 0.5]], np.float32))
    assert (amount.tolist(), chosen["a"], chosen["b"].tolist()) == ([0, 3], 7, [0, 1])

    flat = [0, 1, 1, 1, 1, 1, 1]
    for mask in (flat, (None, {"a": [0, 1, 1]}), ([1, 1], flat), ([0, 1, 1], [1, 1], [1, 1])):
        assert actions.stack_masks([mask]).tolist() == [flat]
    for mask, message in [((None, {"c": [1]}), "the key 'c'"), ((None, {"a": [1]}), "has 1 entr")]:
        with pytest.raises(ValueError, match=message):
            actions.stack_masks([mask])


def first_layers_input(space, image):
    agent = ActorCritic(
        ModelSpec(SpaceCodec(space, TWO, None), [], "tanh", False, None), torch.device("cpu")
    )
    seen = []
    agent.network.cnns[0].layers[0].register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    agent.distribution(agent.codec.stack([image]), None)
    return seen[0][0].numpy()


@pytest.mark.parametrize(("high", "dtype"), [(255, np.uint8), (255, np.float32), (1, bool)])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((20, 24), "hw"),
        ((20, 24, 3), "hwc"),
        ((3, 20, 24), "chw"),
        ((7, 7, 20), "hwc"),
        ((12, 8, 8), "chw"),
        ((4, 20, 24, 3), "khwc"),
        ((4, 20, 20, 1), "khwc"),
        ((4, 3, 20, 24), "kchw"),
    ],
)
def test_every_layout_of_an_image_reaches_the_cnn_as_channels(shape, order, high, dtype):
    image = np.random.default_rng(0).integers(high + 1, size=shape).astype(dtype)
    wanted = np.einsum(f"{order}->{''.join(x for x in 'kchw' if x in order)}", image / high)
    found = first_layers_input(spaces.Box(0, high, shape, dtype), image)
    np.testing.assert_allclose(found, wanted.reshape(-1, *wanted.shape[-2:]), rtol=1e-6)


@pytest.mark.parametrize("shape", [(4, 17), (3, 3, 2), (32, 20), (4, 2, 3, 3)])
def test_a_table_of_features_is_no_image(shape):
    assert SpaceCodec(spaces.Box(-5, 5, shape), TWO, None).leaves[0].kind == "vector"


def test_only_finite_numbers_in_an_info_become_metrics():
    info = {"a": np.bool_(True), 3: np.array([2]), "in": {"r": 1.5}, "text": "x", "list": [1]}
    info |= {"nan": np.nan, "huge": 10**400, "mask": np.ones(3), "none": None}
    info["itself"] = info["loop"] = {}
    info["loop"]["loop"] = info["loop"]
    assert numbers_in(info) == {"info/a": 1, "info/3": 2, "info/in/r": 1.5}

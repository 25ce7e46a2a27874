"""Cuts fragments into the sequences that a recurrent network trains on, and finds their states.

A fragment holds only the state in which it began. The later ones are computed again with the
learner's weights, so stale weights reach training only through that first state.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.gym.envs.codec import concatenate
from headrace.gym.envs.spaces import Array
from headrace.gym.models.recurrent import RecurrentNetwork, Sequences
from headrace.gym.types import Fragment
from headrace.watchdog import heartbeat


def unroll_fragments(
    network: RecurrentNetwork, features: Tensor, fragments: Sequence[Fragment], length: int
) -> tuple[Tensor, Sequences]:
    """Return each row's outputs with its value as a last column, and the transitions' sequences.

    `features` has the transitions of all the fragments, and then all their final observations.
    """
    count = sum(len(fragment.rewards) for fragment in fragments)
    first_rows = np.cumsum([0, *(len(fragment.rewards) for fragment in fragments)])
    first_finals = np.cumsum([count, *(len(fragment.final_obs[0]) for fragment in fragments)])
    order, time, first_states = concatenate(map(_episodes, fragments, first_rows, first_finals))

    starts = time % length == 0
    rows = np.full((starts.sum(), min(length, time.max() + 1)), -1)
    rows[starts.cumsum() - 1, time % length] = order
    place = time[starts] // length  # of each sequence in its episode
    states = np.zeros((len(rows), network.state_size), np.float32)
    states[place == 0] = first_states
    sequences = Sequences(*(torch.from_numpy(x).to(features.device) for x in (rows, states)))

    steps, results = [], []
    for number in range(place.max() + 1):
        which = (place == number).nonzero()[0]
        own = sequences.select(torch.from_numpy(which))
        outputs, values, after = network.unroll(features[own.steps], own)
        goes_on = np.append(place, 0)[which + 1] > 0
        sequences.states[which[goes_on] + 1] = after[goes_on]
        steps.append(own.steps)
        results.append(torch.cat([outputs, values[:, None]], 1))
        heartbeat.beat()
    sequences.rows[sequences.rows >= count] = -1  # a final observation is not trained on
    in_order = torch.cat(results)[torch.cat(steps).argsort()]
    return in_order, sequences.select((sequences.rows[:, 0] >= 0).nonzero()[:, 0])


def _episodes(fragment: Fragment, first_row: int, first_final: int) -> tuple[Array, Array, Array]:
    """Return the rows by episode, their times in it, and the state in which each episode begins.

    An episode that was cut short is followed by its final observation.
    """
    assert fragment.states is not None
    valid, bootstrap = fragment.valid, fragment.bootstrap
    # The last axis has a transition's row, and then that of the final observation after it.
    rows = np.full((*valid.shape, 2), -1)
    rows[valid, 0] = first_row + np.arange(valid.sum())
    rows[bootstrap, 1] = first_final + np.arange(bootstrap.sum())
    is_last = np.stack([fragment.terminated, bootstrap], -1)
    rows, is_last = rows.swapaxes(0, 1), is_last.swapaxes(0, 1)
    env = (rows >= 0).nonzero()[0]
    order, is_first = rows[rows >= 0], np.roll(is_last[rows >= 0], 1)
    time = np.arange(len(order)) - is_first.nonzero()[0][is_first.cumsum() - 1]
    began_earlier = np.diff(env[is_first], prepend=-1) > 0
    return order, time, fragment.states[env[is_first]] * began_earlier[:, None]

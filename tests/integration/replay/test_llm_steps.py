"""Replaying the steps of a language model whose loss was a Python object with a state."""

import math

import pytest
import torch

import tiny
from headrace.checkpoint.kept_steps import kept_steps
from headrace.llm.learner.recording import read_update
from replaying import logged_norm, replay, replay_text, train_spoiling


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("replay")
    rows = [{"prompt": f"{n}=\x1b[2J\x9b1A\r?", "n": n} for n in range(10)]
    data = tiny.write_rows(out / "rows.jsonl", rows)
    settings = {"steps": 12, "learner": {"replay_steps": 1}, "rollout": {"max_staleness": 0}}
    config = tiny.make_config(model_folder(), data, **settings)
    train_spoiling(config, out / "run", {10: 1e4, 11: math.nan})
    assert kept_steps(out / "run") == [1, 10, 11]
    return out / "run"


def test_a_groups_share_is_its_gradients_projection_on_the_total(run, model_folder):
    model, gradients = tiny.load_model(model_folder()), {}
    for turn in read_update(run / "replay/step-1")[1]:
        logprobs = tiny.naive_logprobs(model, turn.context, turn.tokens, 1.0)
        loss = -turn.advantage * turn.loss_weight * logprobs.sum()
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
        gradients[turn.place[0]] = gradients.get(turn.place[0], 0) + gradient
    total = sum(gradients.values())
    expected = {group: float(own @ total / (total @ total)) for group, own in gradients.items()}
    found = replay(run, 1)
    assert {g["id"]: g["share"] for g in found["groups"]} == pytest.approx(expected, abs=1e-3)
    rows = {group["id"]: group["row"] for group in tiny.read_rows(run / "groups.jsonl")}
    assert all(group["row"] == rows[group["id"]] for group in found["groups"])


def test_a_spike_is_traced_to_the_loss(run):
    found = replay(run, 10)
    assert found["logged_grad_norm"] == logged_norm(run, 10) == pytest.approx(found["grad_norm"])
    assert found["groups"][0]["share"] > 0.99
    assert found["tokens"][0]["group"] == found["groups"][0]["id"] == 36
    assert "llm.loss (replaying.SpoiledLoss)" in found["cause"]


def test_a_gradient_that_is_not_finite_is_reproduced(run):
    found = replay(run, 11)
    assert (found["grad_norm"], found["logged_grad_norm"], found["reproduced"]) == (
        None,
        None,
        True,
    )
    assert [group["finite"] for group in found["groups"]] == [False, True, True, True]
    assert {token["group"] for token in found["tokens"]} == {found["groups"][0]["id"]}
    assert found["fix"].startswith("make llm.loss safe")


def test_text_cannot_act_on_the_terminal(run):
    assert all(line.isprintable() for line in replay_text(run, 10).split("\n"))

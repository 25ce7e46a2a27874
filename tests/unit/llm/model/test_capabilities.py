"""The probe that decides whether a model's sequences can be packed."""

import pytest
import torch

import tiny
from headrace.llm.model.capabilities import enable_fast_paths, probe_tokens


@pytest.mark.parametrize(
    ("dtype", "in_every_trial", "packs"),
    [(torch.bfloat16, False, True), (torch.bfloat16, True, False), (torch.float32, False, False)],
)
def test_one_input_that_magnifies_rounding_does_not_turn_packing_off(
    model_folder, dtype, in_every_trial, packs
):
    model = tiny.load_model(model_folder()).to(dtype)
    highest = [tokens[0] for tokens in probe_tokens(model, [[9]])]
    upsetting = torch.tensor(highest if in_every_trial else highest[-1:])

    def upset_when_packed(_, inputs, embedded):
        is_upset = torch.isin(inputs[0], upsetting) & (len(embedded) == 1)
        return torch.where(is_upset[..., None], -embedded, embedded)

    model.get_input_embeddings().register_forward_hook(upset_when_packed)
    assert enable_fast_paths(model).no_packing == (None if packs else "packing changes its output")

"""Each family of the docs' table of models trains, reaches the built-in engine, and exports."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import families
import tiny
from headrace import InputError, Trainer
from headrace.checkpoint.manifest import find_checkpoint
from headrace.llm.export import export
from headrace.llm.learner.learner import LLMLearner
from headrace.llm.types import Completion
from headrace.workloads import workload_of
from paths import ROOT

PROMPT, TOKENS = [1, *range(3, 30)], [5, 9, 4, 30, 8, 6]
LOCAL = {"max_staleness": 0, "reward_processes": 0}


def table():
    """The docs' row for each `model_type`."""
    page = (ROOT / "docs/models.md").read_text().split("\n## ")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in re.findall(r"(?m)^\|.*", page))
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    return {kind: row for row in rows for kind in re.findall(r"`(\w+)`", row["`model_type`"])}


def varied(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def settings(folder, data, **llm):
    sizes = {"group_size": 4, "groups_per_step": 2, "max_new_tokens": 6}
    llm = {"reward": varied, "temperature": 2.0} | sizes | llm
    return tiny.make_config(str(folder), data, steps=2, llm=llm, rollout=LOCAL)


def logprobs(model):
    with torch.no_grad():
        return tiny.naive_logprobs(model, PROMPT, TOKENS, 1)


def trained(config, out):
    """Train for two steps, and return the logprobs of a learner that loads the checkpoint."""
    with Trainer(config, out) as trainer:
        for metrics in (trainer.step(), trainer.step()):
            assert metrics["policy/grad_norm"] > 0
            assert metrics["policy/logprob_gap"] < 1e-3
        trainer.save()
    learner = LLMLearner(config.llm, config.learner, start=find_checkpoint(out))
    if not learner.notes:  # it packs, so it has Headrace's attention
        learner.model.set_attn_implementation("eager")
    return logprobs(learner.model)


def stored(folder):
    return {k: v for path in Path(folder).glob("*.safetensors") for k, v in load_file(path).items()}


def test_the_table_lists_the_families_that_are_tested():
    assert table().keys() == families.CONFIGS.keys()


@pytest.mark.parametrize("family", families.CONFIGS)
def test_the_table_says_how_it_runs(family, family_folder, data):
    row, config = table()[family], settings(family_folder(family), data)
    is_packed = not LLMLearner(config.llm, config.learner).notes
    assert row["Learner"] == ("packed" if is_packed else "a sequence at a time")
    is_batched = not tiny.make_engine(config.llm.model).notes
    assert row["Built-in engine"] == ("batched" if is_batched else "a sequence at a time")
    for column, rank in [("vLLM", 0), ("vLLM with LoRA", 4)]:
        with_vllm = settings(config.llm.model, data, engine="vllm", lora_rank=rank)
        if row[column] == "refused":
            with pytest.raises(InputError, match=f"is a {family}, and vLLM"):
                workload_of(with_vllm)
        else:
            notes = " ".join(workload_of(with_vllm).notes)
            assert ("experts frozen" in notes) == ("experts frozen" in row[column])


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", families.CONFIGS)
def test_it_trains_and_its_export_loads_as_the_original_does(
    family, lora_rank, family_folder, data, tmp_path
):
    folder = family_folder(family)
    expected = trained(settings(folder, data, lora_rank=lora_rank), tmp_path / "run")
    export(saved := find_checkpoint(tmp_path / "run"), tmp_path / "out", adapter=False, base=None)
    original, exported = families.load(folder), families.load(tmp_path / "out")
    assert type(exported) is type(original)
    assert stored(tmp_path / "out").keys() == stored(folder).keys()
    assert (logprobs(original) - expected).abs().max() > 1e-2
    torch.testing.assert_close(logprobs(exported), expected, atol=1e-3, rtol=0)
    for name, tensor in stored(tmp_path / "out").items():
        assert not re.search("vis|projector", name) or torch.equal(tensor, stored(folder)[name])
    if lora_rank:
        export(saved, tmp_path / "adapter", adapter=True, base=None)
        adapted = peft.PeftModel.from_pretrained(original, tmp_path / "adapter").get_base_model()
        torch.testing.assert_close(logprobs(adapted), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", families.CONFIGS)
def test_a_shared_prefix_and_checkpointing_give_the_naive_gradient(family, family_folder, data):
    llm = {"micro_batch_tokens": 16, "gradient_checkpointing": True, "temperature": 1.0}
    config = settings(family_folder(family), data, **llm)
    learner, naive = LLMLearner(config.llm, config.learner), families.load(config.llm.model)
    sampled, advantages = [TOKENS, TOKENS[::-1], [*TOKENS[1:], 7]], [1.0, -0.5, 0.25]
    completions = []
    for tokens, advantage in zip(sampled, advantages, strict=True):
        chosen = tiny.naive_logprobs(naive, PROMPT, tokens, 1)
        (-advantage * chosen.sum() / 18).backward()
        completions.append(Completion(tokens, chosen.tolist(), [0] * 6))
    learner.prepare([tiny.as_group(PROMPT, completions, advantages)])
    learner.accumulate_gradient()
    actual, expected = (
        torch.cat(
            [p.grad.flatten() for p in model.get_decoder().parameters() if p.grad is not None]
        )
        for model in (learner.model, naive)
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_compute_in_bfloat16_over_float32_weights(family, family_folder, data, tmp_path):
    config = settings(family_folder(family), data, dtype="bfloat16")
    with Trainer(config, tmp_path) as trainer:
        assert trainer.step()["policy/logprob_gap"] < 0.1
        after = stored(trainer.save() / "model")
    name = min(name for name in after if ".experts." in name and "down_proj" in name)
    assert after[name].dtype == torch.float32
    assert not torch.equal(after[name], stored(config.llm.model)[name])


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_5", "mtp.fc.weight"), ("glm4_moe", "model.layers.2.eh_proj.weight")],
)
def test_an_export_has_the_processor_and_the_layers_for_speculative_decoding(
    family, name, family_folder, data, tmp_path
):
    folder, layer = shutil.copytree(family_folder(family), tmp_path / "model"), torch.rand(4, 4)
    tensors = {key: tensor.clone() for key, tensor in stored(folder).items()} | {name: layer}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text("{}")
    about = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(about))
    expected = trained(settings(folder, data), tmp_path / "run")
    export(find_checkpoint(tmp_path / "run"), tmp_path / "out", adapter=False, base=None)
    assert torch.equal(stored(tmp_path / "out")[name], layer)
    assert (tmp_path / "out/preprocessor_config.json").exists() == (family == "qwen3_5")
    torch.testing.assert_close(logprobs(families.load(tmp_path / "out")), expected)


def quantised(source, folder, **about):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": about}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_quantised_weights_are_refused_by_name_where_they_cannot_train(
    family_folder, data, tmp_path
):
    awq = quantised(family_folder("llama"), tmp_path / "awq", quant_method="awq")
    with pytest.raises(InputError, match="llama quantised with awq"):
        workload_of(settings(awq, data))
    mxfp4 = quantised(family_folder("gpt_oss"), tmp_path / "mxfp4", quant_method="mxfp4")
    with pytest.raises(InputError, match=r"gpt_oss quantised with mxfp4.*llm.engine=native"):
        workload_of(settings(mxfp4, data, engine="vllm", lora_rank=4))


def as_mxfp4(name, tensor):
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.full(shape, 121).byte()}
    return {name: tensor.clone()}


def as_fp8(name, tensor):
    if name.endswith("proj.weight"):
        scales = torch.full([size // 32 for size in tensor.shape], 0.5)
        return {name: (2 * tensor).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    return {name: tensor.clone()}


@pytest.mark.parametrize(
    ("family", "convert", "about"),
    [
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
        ("qwen3_moe", as_fp8, {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    ],
)
def test_the_makers_quantised_checkpoints_train_and_export_dequantised(
    family, convert, about, family_folder, data, tmp_path
):
    torch.manual_seed(0)
    original = stored(family_folder(family))
    folder = quantised(family_folder(family), tmp_path / "model", **about)
    tensors = {k: v for pair in original.items() for k, v in convert(*pair).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    expected = trained(settings(folder, data), tmp_path / "run")
    export(find_checkpoint(tmp_path / "run"), tmp_path / "out", adapter=False, base=None)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert stored(tmp_path / "out").keys() == original.keys()
    torch.testing.assert_close(logprobs(families.load(tmp_path / "out")), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "glm4_moe", "gpt_oss"])
def test_lora_adapts_the_experts_or_says_that_they_are_frozen(family, family_folder, data):
    config = settings(family_folder(family), data, lora_rank=2)
    model = LLMLearner(config.llm, config.learner).model
    adapted = [name for name, p in model.named_parameters() if p.requires_grad]
    is_said = any("experts frozen" in note for note in workload_of(config).notes)
    assert is_said != any(".experts." in name for name in adapted)


def test_lora_leaves_out_what_a_mambas_kernels_would_bypass(model_folder, data):
    config = settings(model_folder("mamba"), data, lora_rank=2)
    names = [name for name, _ in LLMLearner(config.llm, config.learner).model.named_parameters()]
    assert any("in_proj.lora_A" in name for name in names)
    assert not any("out_proj.lora_A" in name for name in names)
    with pytest.raises(InputError, match="cannot adapt out_proj"):
        workload_of(settings(config.llm.model, data, lora_rank=2, lora_targets=["out_proj"]))

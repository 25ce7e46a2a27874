"""TRL's SFTTrainer on a file's conversations, in their order. Runs in the peer's environment."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import save_file
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer
from trl_peer import Stopwatch

# SmolLM2's template, with the marks that `assistant_only_loss` needs around what a rollout samples.
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
)


class FirstGradient(TrainerCallback):
    def __init__(self, path):
        self.path = path

    def on_pre_optimizer_step(self, *_, model, **__):
        if not self.path.exists():
            save_file({name: p.grad.clone() for name, p in model.named_parameters()}, self.path)


def main(model, data, options, out):
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    options, tokenizer = json.loads(options), AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = TEMPLATE
    stopwatch = Stopwatch()
    callbacks = [FirstGradient(Path(out, "gradient.safetensors"))] * options.pop("gradient", False)
    settings = {
        "output_dir": out,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": getattr(torch, options.pop("weights", "float32"))},
        "assistant_only_loss": True,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": 2e-5,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = SFTTrainer(
        model,
        SFTConfig(**settings | options),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[stopwatch, *callbacks],
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    result = {"step_seconds": stopwatch.seconds, "losses": losses}
    Path(out, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])

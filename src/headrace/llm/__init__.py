"""The language-model workload: GRPO."""

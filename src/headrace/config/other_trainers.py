"""What other trainers call Headrace's settings, so that their names lead to ours.

The names are from docs/migrating.md, and from CleanRL's PPO. Each is the end of a dotted name.
"""

_NAMES = {
    "steps": "total_timesteps max_steps total_training_steps max_training_steps training_iteration "
    "num_train_epochs total_epochs timesteps iterations",
    "llm.model": "model.path model_name model_name_or_path model_id",
    "llm.revision": "model_revision",
    "llm.dtype": "bf16 torch_dtype",
    "llm.data": "train_dataset train_files train_data dataset dataset_name",
    "llm.reward": "reward_funcs custom_reward_function custom_reward_function.path "
    "custom_reward_function.name reward_fn",
    "llm.env": "env_class",
    "llm.env_config": "skyrl_gym env_kwargs",
    "llm.tools": "tool_config_path",
    "llm.max_turns": "max_tool_calling_iterations max_assistant_turns",
    "llm.chat_template_args": "chat_template_kwargs apply_chat_template_kwargs",
    "llm.max_prompt_tokens": "max_prompt_length",
    "llm.skip_long_prompts": "filter_overlong_prompts",
    "llm.group_size": "num_generations n n_samples_per_prompt",
    "llm.groups_per_step": "generation_batch_size train_batch_size batch_size",
    "llm.minibatches": "steps_per_generation gradient_accumulation_steps ppo_mini_batch_size "
    "policy_mini_batch_size num_minibatches minibatch_size",
    "llm.updates_per_batch": "num_iterations ppo_epochs update_epochs_per_batch epochs",
    "llm.micro_batch_tokens": "per_device_train_batch_size ppo_max_token_len_per_gpu "
    "max_tokens_per_microbatch ppo_micro_batch_size_per_gpu use_dynamic_bsz",
    "llm.max_new_tokens": "max_completion_length max_response_length max_generate_length "
    "max_tokens max_length",
    "llm.advantage": "scale_rewards adv_estimator norm_adv_by_std_in_grpo advantage_estimator "
    "grpo_norm_by_std",
    "llm.loss": "loss_type importance_sampling_level loss_mode policy_loss_type",
    "llm.loss_average": "loss_type loss_agg_mode loss_reduction",
    "llm.clip": "epsilon clip_ratio clip_ratio_low eps_clip_low clip_range",
    "llm.clip_high": "epsilon_high clip_ratio_high eps_clip_high",
    "llm.kl_coef": "beta use_kl_loss kl_loss_coef",
    "llm.mask_truncated": "mask_truncated_completions apply_overlong_filtering",
    "llm.max_importance_weight": "vllm_importance_sampling_clip_max rollout_is "
    "rollout_is_threshold tis_ratio_type token_tis_ratio_clip_high",
    "llm.old_logprobs": "bypass_mode",
    "llm.sample_full_batch": "filter_groups.enable dynamic_sampling.type",
    "llm.overlong_buffer": "overlong_buffer_cfg.len",
    "llm.overlong_penalty": "penalty_factor",
    "llm.gradient_checkpointing": "enable_gradient_checkpointing",
    "llm.offload_optimizer": "optimizer_offload",
    "llm.lora_rank": "peft_config r lora_r rank",
    "llm.lora_alpha": "alpha",
    "llm.lora_targets": "target_modules lora_target_modules",
    "llm.engine": "use_vllm rollout.name",
    "llm.keep_kv_cache": "clear_kv_cache_on_weight_sync",
    "llm.engine_args": "engine_kwargs.vllm engine_init_kwargs",
    "llm.engine_args.gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "llm.engine_args.tensor_parallel_size": "vllm_tensor_parallel_size tensor_model_parallel_size",
    "gym.env": "env_id",
    "gym.env_config": "env_kwargs",
    "gym.envs_per_worker": "n_envs num_envs num_envs_per_env_runner num_envs_per_worker",
    "gym.batch_size": "n_steps num_steps train_batch_size train_batch_size_per_learner "
    "rollout_fragment_length",
    "gym.minibatch_size": "num_minibatches sgd_minibatch_size minibatches",
    "gym.epochs": "n_epochs num_epochs update_epochs num_sgd_iter ppo_epochs",
    "gym.gae_lambda": "lambda_ lambda lam",
    "gym.clip": "clip_range clip_param clip_coef epsilon",
    "gym.entropy_coef": "ent_coef entropy_coeff",
    "gym.value_coef": "vf_coef vf_loss_coeff",
    "gym.target_kl": "kl_target",
    "gym.hidden": "net_arch fcnet_hiddens policy_kwargs",
    "gym.activation": "activation_fn fcnet_activation",
    "gym.recurrent": "use_lstm lstm use_rnn rnn_type",
    "gym.sequence_length": "max_seq_len recurrence",
    "gym.wrappers": "wrapper_class env_wrapper",
    "gym.model": "policy",
    "gym.normalize_advantages": "normalize_advantage norm_adv",
    "gym.normalize_observations": "norm_obs observation_filter",
    "gym.normalize_rewards": "norm_reward",
    "rollout.workers": "num_env_runners num_rollout_workers num_workers num_engines",
    "rollout.colocate": "vllm_mode hybrid_engine colocate_all",
    "rollout.max_staleness": "staleness_threshold max_staleness_steps fully_async.enabled",
    "learner.workers": "num_learners nnodes n_gpus_per_node policy_num_nodes "
    "policy_num_gpus_per_node",
    "learner.gpus_per_worker": "num_gpus_per_learner num_gpus device cuda",
    "learner.lr": "learning_rate",
    "learner.lr_schedule": "lr_scheduler_type scheduler anneal_lr",
    "learner.warmup_steps": "lr_warmup_steps num_warmup_steps warmup_ratio",
    "learner.max_grad_norm": "grad_clip",
    "eval.data": "eval_dataset val_files val_data",
    "eval.every": "eval_steps test_freq eval_interval evaluation_interval eval_freq",
    "eval.samples": "num_generations_eval val_kwargs.n eval_n_samples_per_prompt",
    "eval.workers": "evaluation_num_env_runners",
    "eval.parallel": "evaluation_parallel_to_training",
    "eval.env_config": "evaluation_config",
    "eval.video": "capture_video record_env record_video",
    "eval.episodes": "evaluation_duration n_eval_episodes",
    "checkpoint.every": "save_steps save_freq ckpt_interval checkpoint_frequency",
    "checkpoint.keep": "save_total_limit max_actor_ckpt_to_keep max_ckpts_to_keep num_to_keep",
    "checkpoint.dir": "default_local_dir ckpt_path",
    "metrics.trackers": "report_to logger track tensorboard_log",
    "--out": "output_dir",
    "--resume": "resume_mode resume_from_checkpoint",
}
OURS = {
    theirs: [ours for ours, names in _NAMES.items() if theirs in names.split()]
    for theirs in " ".join(_NAMES.values()).split()
}
"""The settings or flags that each name may mean."""

# Copying the number would be a mistake for these.
UNITS = {
    "total_timesteps": "It counts batches, so divide by gym.batch_size",
    "timesteps": "It counts batches, so divide by gym.batch_size",
    "num_train_epochs": "It counts batches, not passes over the data",
    "total_epochs": "It counts batches, not passes over the data",
    "n_steps": "It counts the steps of all the environments together",
    "num_steps": "It counts the steps of all the environments together",
    "generation_batch_size": "It counts prompts, not completions",
    "per_device_train_batch_size": "It counts tokens",
    "ppo_micro_batch_size_per_gpu": "It counts tokens",
    "ppo_mini_batch_size": "It is their number, not their size",
    "policy_mini_batch_size": "It is their number, not their size",
    "warmup_ratio": "It counts steps",
    "clear_kv_cache_on_weight_sync": "It has the opposite meaning",
}

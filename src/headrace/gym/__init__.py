"""PPO on Gymnasium environments."""

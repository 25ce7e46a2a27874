"""Generation: token ids in; token ids, logprobs, versions and a finish reason out."""

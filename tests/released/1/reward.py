def score(completion, row, token_ids):
    return sum(token_ids)

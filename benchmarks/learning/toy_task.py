"""A task and a small model on which a run takes seconds: name the digit among some letters.

The model is trained here on replies that are right a third of the time. They vary in their opening
words, and some list several digits, so that a reward has something to favour.
"""

import random
import string

import torch
import transformers as tf

import tiny

OPENINGS = {"": 4, "it is ": 3, "i think ": 2, "sure ": 1}
SHARE_THAT_LISTS = 0.15
UPDATES, BATCH = 700, 32


def question(rng):
    characters = [*rng.choices(string.ascii_lowercase, k=3), digit := rng.choice("123456789")]
    return {"prompt": "".join(rng.sample(characters, 4)) + "?", "answer": digit}


def reply(row, rng, *, is_right):
    opening = rng.choices(list(OPENINGS), list(OPENINGS.values()))[0]
    if is_right:
        return opening + row["answer"]
    if rng.random() < SHARE_THAT_LISTS:
        return opening + " ".join(rng.sample("0123456789", rng.randint(2, 8)))
    return opening + rng.choices([row["answer"], "0", str(rng.randrange(10))], [3.5, 4.5, 2])[0]


def save_model(folder):
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), tiny.make_tokenizer()
    config = tiny.PACKED["llama"]()
    config.update({"hidden_size": 64, "head_dim": 16, "initializer_range": 0.02})
    model = tf.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, UPDATES)
    for update in range(UPDATES):
        rows = [question(rng) for _ in range(BATCH)]
        # From mixed replies alone, so small a model never learns to look at the prompt.
        replies = [reply(row, rng, is_right=update < UPDATES / 2) for row in rows]
        texts = [f"u:{r['prompt']}\na:{text}</s>" for r, text in zip(rows, replies, strict=True)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        labels[:, : len("_u:1234?\na:")] = -100
        model(input_ids=batch.input_ids, labels=labels).loss.backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)


def prepare(folder):
    """Write the model and the rows into `folder`, unless they are there."""
    if not (folder / "model").exists():
        save_model(folder / "model")
    rng = random.Random(1)
    rows = list({row["prompt"]: row for row in (question(rng) for _ in range(1500))}.values())
    held_out, train = rows[:100], rows[100:]
    tiny.write_rows(folder / "held-out.jsonl", held_out)
    tiny.write_rows(folder / "train.jsonl", train)
    # The model never writes two digits together, so it gets only one row in 25 of these.
    hard = [row | {"answer": row["answer"] * 2} if n % 25 else row for n, row in enumerate(train)]
    tiny.write_rows(folder / "hard.jsonl", hard)
    # Only the commonest reply to every prompt scores here, so the policy narrows to it.
    skewed = [row | {"answer": "7"} if n % 5 < 2 else row for n, row in enumerate(hard)]
    tiny.write_rows(folder / "skewed.jsonl", skewed)
    # The prompt does not tell the answer here, so listing digits is the only way to score more.
    guessed = [row | {"answer": str(rng.randrange(10))} for row in train]
    tiny.write_rows(folder / "unanswerable.jsonl", guessed)

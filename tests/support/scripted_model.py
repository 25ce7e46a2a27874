"""Running real agents against the real endpoint, with scripted completions in place of a model."""

import asyncio
import math
from contextlib import closing

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import templates
from headrace.config.llm import LLMConfig
from headrace.config.rollout import RolloutConfig
from headrace.llm.agents.plan import plan_agent
from headrace.llm.data.chat import Chat
from headrace.llm.engines.protocol import StopConditions
from headrace.llm.preflight import ScoringSpec
from headrace.llm.rewards.loading import plan_rewards
from headrace.llm.rollout.episode import EpisodeRunner
from headrace.llm.rollout.group import OpenGroup
from headrace.llm.types import Completion, PromptTask, Request, Turn

ROW = {"prompt": "Hello"}


def tokenizer(template=templates.HERMES):
    """A token for each byte, and one for "ab", so that a text has more than one spelling."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({text: n for n, text in enumerate(alphabet)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token=templates.END
    )


def save_model(folder, template=templates.HERMES):
    """A tiny model with random weights, which can read any agent's prompts."""
    words = tokenizer(template)
    tf.set_seed(0)
    config = tf.LlamaConfig(
        vocab_size=len(words),
        hidden_size=128,  # vLLM's kernels do not support smaller attention heads
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=words.eos_token_id,
    )
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


class Model:
    """Gives its replies in order, and then the last for ever. A reply is a text, or a list of
    texts that are tokenised apart."""

    def __init__(self, *replies, template=templates.HERMES, seconds=0):
        self.tokenizer, self.requests = tokenizer(template), []
        self._replies, self._seconds = replies, seconds
        self.stopping = StopConditions(frozenset([self.tokenizer.eos_token_id]), (), self.tokenizer)

    async def generate(self, group, request, index):
        reply = self._replies[min(len(self.requests), len(self._replies) - 1)]
        self.requests.append(request)
        await asyncio.sleep(self._seconds)
        parts = [reply] if isinstance(reply, str) else reply
        stopping, completion = self.stopping.of(request), Completion(finish_reason="length")
        for token in self.tokens(*parts, templates.END)[: request.max_new_tokens]:
            completion.tokens.append(token)
            if stopping.has_stopped(completion.tokens):
                completion.finish_reason = "stop"
                break
        return Turn(request.prompt, completion, stopping.text(completion.tokens))

    def tokens(self, *texts):
        return [token for text in texts for token in self.tokenizer.encode(text)]

    def play(self, agent, episodes=1, rollout=(), **settings):
        """Run a group of the agent's episodes on threads of this process. Returns the first."""
        llm = LLMConfig(
            **{"model": "m", "data": "d", "max_new_tokens": 200} | settings, agent=agent
        )
        spec = ScoringSpec(
            plan_rewards(llm, 1, for_other_processes=False),
            agent=plan_agent(llm, for_other_processes=False),
        )
        self.chat = Chat(self.tokenizer, llm)
        rollout = RolloutConfig(reward_processes=0, **dict(rollout))
        request = Request([], episodes, llm.max_new_tokens, llm.temperature, (0,))
        messages = self.chat.opening(ROW["prompt"])
        self.group = OpenGroup(0, PromptTask(request, ROW, messages, llm.max_episode_tokens), 0)
        runner = EpisodeRunner(llm, rollout, spec, self.chat, math.inf, self.stopping.tokens)
        with closing(runner):
            runs = (runner.run(self.group, index, self.generate) for index in range(episodes))
            tasks = list(map(runner.loop.start, runs))
            while not all(task.done() for task in tasks):
                runner.loop.wait(0.01)
                runner.loop.step()
        self.episodes = [task.result() for task in tasks]
        return self.episodes[0]

"""Small chat templates, one for each way in which real ones write replies and tool calls."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headrace.config.llm import LLMConfig
from headrace.llm.data.chat import Chat

END = "<|im_end|>"


def _turns(call="", *, content="{{ m.content }}", opened="", checks=""):
    """A template in ChatML, which writes each call `c` of a message `m` as `call` says."""
    listing = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    calls = "{% for t in m.tool_calls or [] %}{% set c = t.function %}" + call + "{% endfor %}"
    return (
        (listing if call else "")
        + "{% for m in messages %}"
        + checks
        + "<|im_start|>{{ m.role }}\n"
        + content
        + (calls if call else "")
        + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opened
        + "{% endif %}"
    )


def _refuse(condition, why):
    return "{% if " + condition + " %}{{ raise_exception('" + why + "') }}{% endif %}"


_EACH_ARGUMENT = "{% for k, v in c.arguments.items() %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_THINKING = (  # it is kept only since the user's last message, and may be in the content
    "{% if m.role == 'assistant' %}{% set parts = m.content.rpartition('\n</think>\n\n') %}"
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}<think>\n"
    "{{ m.reasoning_content or parts[0].removeprefix('<think>\n') }}\n</think>\n\n{% endif %}"
    "{{ parts[2] }}{% else %}{{ m.content }}{% endif %}"
)
_NINE = "an id has nine characters"

NO_TOOLS = _turns()
HERMES = _turns("<tool_call>\n{{ c | tojson }}\n</tool_call>")
LLAMA = _turns(
    '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}',
    checks=_refuse("m.tool_calls and m.tool_calls | length > 1", "one call at a time"),
)
NEMO = _turns(
    _refuse("t.id | length != 9", _NINE) + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    "{{ dict(c, id=t.id) | tojson }}{{ ']' if loop.last }}",
    checks=_refuse("m.role == 'tool' and m.tool_call_id | length != 9", _NINE),
)
MINISTRAL = _turns("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}")
QWEN_TAGS = _turns(
    "<tool_call>\n<function={{ c.name }}>\n" + _EACH_ARGUMENT + "<parameter={{ k }}>\n"
    "{{ v | tojson if v is mapping else v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    content=_THINKING,
    opened="<think>\n",
)
GLM = _turns(
    "<tool_call>{{ c.name }}\n" + _EACH_ARGUMENT + "<arg_key>{{ k }}</arg_key>\n"
    "<arg_value>" + _VALUE + "</arg_value>\n{% endfor %}</tool_call>",
    content=_THINKING,
)
PYTHONIC = _turns(
    "<call>{{ c.name }}(" + _EACH_ARGUMENT + "{{ k }}={{ v | tojson }},{% endfor %})</call>"
)
"""Headrace has no parser for this form."""
HARMONY = (
    "{% for t in tools or [] %}<|start|>developer<|message|>"
    "{{ t.function.name + ': ' + t.function.description }}<|end|>{% endfor %}"
    "{% for m in messages %}"
    + _refuse("'<|channel|>' in m.content", "content holds a channel")
    + _refuse("m.tool_calls and m.content and m.thinking", "both content and thinking")
    + _refuse("m.role == 'tool' and not loop.previtem.tool_calls", "a result with no call")
    + "{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}{% if m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ c.name }}<|channel|>commentary json<|message|>"
    "{{ c.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

WITH_CALLS = {
    "hermes": HERMES,
    "llama": LLAMA,
    "nemo": NEMO,
    "ministral": MINISTRAL,
    "qwen-tags": QWEN_TAGS,
    "glm": GLM,
    "harmony": HARMONY,
}


def byte_tokenizer(template):
    """A tokenizer that can spell any text, with a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token=END
    )
    tokenizer.add_tokens(["<|call|>", "<|return|>"], special_tokens=True)
    return tokenizer


def chat(template, tools=(), **options):
    llm = LLMConfig(model="m", data="d", reward="r")
    return Chat(byte_tokenizer(template), llm, tools, **options)


def make_parrot(folder, template, text, stop=END):
    """Save a model that answers every prompt with `text`, as one token, and then `stop`."""
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens([text])
    word, end = tokenizer.convert_tokens_to_ids([text, stop])
    size = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**size, **ids, num_hidden_layers=1))
    with torch.no_grad():  # the layer adds nothing, so each token alone decides the next
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, 0] = 1
        embedding[word, :2] = torch.tensor([0, 1])
        head[word, 0] = head[end, 1] = 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)

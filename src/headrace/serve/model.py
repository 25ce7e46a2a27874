"""A checkpoint's language model, loaded to answer requests.

The engine and the requests run on one `SteppedLoop`, on the thread that calls `advance`.
"""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from headrace.checkpoint.manifest import SETTINGS, Checkpoint
from headrace.config import Config
from headrace.config.llm import EngineArgs, LLMConfig
from headrace.config.sources import Sources
from headrace.errors import InputError
from headrace.evaluate import diagnosed, has_gpu, note
from headrace.llm.agents.completer import Completer
from headrace.llm.data.chat import Chat
from headrace.llm.endpoint.types import ChatReply, ChatRequest, RequestError
from headrace.llm.engines.native.engine import NativeEngine
from headrace.llm.engines.protocol import StopConditions
from headrace.llm.export import for_scoring
from headrace.llm.model.loading import ModelSource, compute_dtype
from headrace.llm.resume import has_legacy_calls
from headrace.llm.rollout.event_loop import SteppedLoop
from headrace.llm.rollout.group import OpenGroup
from headrace.llm.rollout.sampler import Sampler
from headrace.llm.types import PromptTask, Request, Turn
from headrace.log import logger
from headrace.runtime.cpus import compute_cores
from headrace.runtime.devices import pick_device

# Only these are read, since the others may name files and secrets that are not here.
_SETTINGS = (
    *("model", "dtype", "system_prompt", "chat_template", "chat_template_args"),
    *("max_new_tokens", "temperature", "top_p", "top_k", "stop"),
)
_SAMPLING = ("temperature", "top_p", "top_k", "seed")
_DEFAULT_TOKENS = 2048  # not the whole context, for which the engine would reserve its cache
_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow the logits
_WAIT_S = 0.5


class ServedModel:
    """A model, with the prompt format and the default sampling settings of its run."""

    def __init__(self, llm: LLMConfig, loop: SteppedLoop, *, legacy_calls: bool) -> None:
        self.loop, self._llm, source = loop, llm, ModelSource(llm.model)
        config, tokenizer = source.config(), source.tokenizer()
        self.chat = Chat(tokenizer, llm, legacy_calls=legacy_calls)
        self.has_template = _has_template(llm)
        stop_tokens = source.stop_tokens(config, tokenizer) | self.chat.stop_tokens
        self._stopping = StopConditions(stop_tokens, llm.stop, tokenizer)
        device = pick_device(int(has_gpu()), "rollout")
        dtype = compute_dtype(llm.dtype, device)
        self.engine = NativeEngine(
            lambda: source.model(dtype, device), self._stopping, EngineArgs()
        )
        self.engine.set_threads(compute_cores())
        self._sampler = Sampler(self.engine, self._stopping)
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        cached = self.engine.max_cached_tokens
        self.context: int = positions if 0 < positions < cached else cached
        """The most tokens in a prompt and its reply together."""

    def defaults(self, request: ChatRequest) -> Request:
        """The request's sampling settings, with the run's for those that it leaves out."""
        llm, given = self._llm, request.sampling
        if refused := [name for name in given if name not in _SAMPLING]:
            message = f"{refused[0]} is not supported, as the engine has no penalties; leave it out"
            raise RequestError(message, refused[0], code="unsupported_parameter")
        temperature = given.get("temperature", llm.temperature)
        return Request(
            prompt=[],
            samples=1,
            max_new_tokens=request.max_tokens or max(llm.max_new_tokens, _DEFAULT_TOKENS),
            temperature=0 if temperature < _GREEDY_BELOW else temperature,
            seed=(int(given.get("seed", secrets.randbits(64))) % (1 << 64),),
            top_p=given.get("top_p", llm.top_p),
            top_k=int(given.get("top_k", llm.top_k)),
        )

    async def reply(self, request: ChatRequest) -> ChatReply:
        """Each request has a `Completer` of its own, so nothing is kept of it afterwards."""
        completer = Completer(self.chat, self.generate, self.context, self._stopping.tokens)
        return (await completer.complete(request, self.defaults(request))).reply

    async def generate(self, request: Request) -> Turn:
        group = OpenGroup(0, PromptTask(request, {}, [], self.context), version=0)
        return await self._sampler.generate(group, request, 0)

    def advance(self) -> None:
        """Sample one token of every reply, or wait briefly for a request."""
        if self.engine.busy:
            self._sampler.step()
        else:
            self.loop.wait(_WAIT_S)
        self.loop.step()


@contextmanager
def loaded(
    saved: Checkpoint, base: str | None, loop: SteppedLoop, *, needs_template: bool
) -> Iterator[ServedModel]:
    """Load a checkpoint. `base` is where the model under its adapter is, if that has moved."""
    # The loop's own handler would raise the error of a request whose client has just left.
    loop.set_exception_handler(lambda _, context: logger.debug(f"a request was dropped: {context}"))
    with diagnosed(), saved.opened() as folder, _settings(folder, base) as llm:
        if needs_template and not _has_template(llm):
            why = "has no chat template" if llm.chat_template else "has llm.chat_template=false"
            raise InputError(
                f"{saved.folder} {why}, so it cannot be given messages; headrace chat continues "
                "raw text with it, and headrace export writes it for another server"
            )
        model = ServedModel(llm, loop, legacy_calls=has_legacy_calls(replace(saved, resumes=True)))
        with closing(model.engine):
            for message in model.engine.notes:
                note(message)
            yield model


@contextmanager
def _settings(folder: Path, base: str | None) -> Iterator[LLMConfig]:
    """The run's settings, with `model` naming a folder that has the trained weights."""
    stored = Sources(folder / SETTINGS, Config)
    if base:
        stored.put("llm.model", base)
    given = {name: v for name in _SETTINGS if (v := stored.value(f"llm.{name}")) is not None}
    config = Config(llm=given | {"data": "unused", "reward": "unused"})
    assert config.llm is not None
    source = ModelSource(config.llm.model)
    if (folder / "adapter").is_dir() and source.is_folder and not Path(source.name).is_dir():
        raise InputError(
            f"this checkpoint is a LoRA adapter for {source.name}, which does not exist; "
            "give that model's place with --base"
        )
    with for_scoring(config, config.llm, folder):
        yield config.llm


def _has_template(llm: LLMConfig) -> bool:
    return llm.chat_template and bool(ModelSource(llm.model).tokenizer().chat_template)

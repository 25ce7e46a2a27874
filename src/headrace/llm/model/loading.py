"""Loading a model, its config and its tokenizer, from a folder or the Hugging Face hub."""

import contextlib
import copy
import functools
import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import logging as transformers_logging

from headrace.errors import InputError
from headrace.llm.model import hub_files
from headrace.llm.model.parts import Model, is_multimodal
from headrace.log import logger
from headrace.runtime.devices import is_out_of_memory
from headrace.runtime.hooks import between_layers
from headrace.runtime.weights import NamedTensors
from headrace.watchdog import heartbeat

_CHECKSUM_SAMPLES, _SAMPLE_BYTES = 64, 4096
_DEQUANTISED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_TEMPLATE = "chat_template.jinja"
_BFLOAT16_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class ModelInfo:
    """What the driver knows about a model without loading its weights."""

    source: "ModelSource"
    config: Any
    tokenizer: Any
    stop_tokens: frozenset[int]
    shapes: Model
    """The model's modules, on the meta device."""

    @property
    def context(self) -> int | None:
        """The most tokens that the model can take, if its config says."""
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return context if context and context > 0 else None


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from: a folder, or a name and revision on the hub."""

    name: str
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute() or Path(self.name).is_dir()

    def pinned(self) -> "ModelSource":
        """Return a copy whose revision is a commit, so that every node loads the same files."""
        if self.is_folder:
            return self
        with self._explained("config"):
            return replace(self, revision=hub_files.commit_of(self.name, self.revision))

    def info(self) -> ModelInfo:
        """Read everything about the model except its weights."""
        config, tokenizer = self.config(), self.tokenizer()
        folder = Path(self.name)
        if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
            raise InputError(f"llm.model: the folder {self.name} has no weights")
        with torch.device("meta"):
            shapes = _auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)
        return ModelInfo(self, config, tokenizer, self.stop_tokens(config, tokenizer), shapes)

    def identity(self, config: Any) -> str:
        """Return a string that changes with the weights, but not when their folder moves."""
        if not self.is_folder:
            return f"{self.name} at {self.revision}"
        checksum = 0
        for path in sorted(Path(self.name).iterdir()):
            if path.suffix in (".safetensors", ".bin"):
                with path.open("rb") as file:
                    for at in range(0, size := path.stat().st_size, size // _CHECKSUM_SAMPLES + 1):
                        file.seek(at)
                        checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
        return f"a {config.model_type} with the checksum {checksum:08x}"

    def config(self) -> Any:
        if self.is_folder and not Path(self.name, "config.json").is_file():
            problem = "has no config.json" if Path(self.name).exists() else "does not exist"
            raise InputError(f"llm.model: the folder {self.name} {problem}")
        config = self._load(transformers.AutoConfig.from_pretrained, "config")
        if _auto_class(config) is None:
            raise InputError(f"llm.model: {self.name} is a {config.model_type}, not a causal model")
        if (method := quantisation(config)) and method not in _DEQUANTISED:
            raise InputError(
                f"llm.model: {self.name} is a {config.model_type} quantised with {method}, and "
                "such weights cannot be trained; name its bfloat16 checkpoint"
            )
        return config

    def tokenizer(self) -> Any:
        # Fetch these first, because transformers treats a failed download as a missing file.
        self.file("tokenizer_config.json")
        self.file(_TEMPLATE, ask=False)
        tokenizer = self._load(_read_tokenizer, "tokenizer")
        if not tokenizer.chat_template and self.file(_TEMPLATE):
            tokenizer = self._load(_read_tokenizer, "tokenizer")
        if not tokenizer.chat_template and is_multimodal(self.config()):
            with self._explained("chat template"):
                if path := self.file("chat_template.json"):
                    tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        return tokenizer

    def stop_tokens(self, config: Any, tokenizer: Any) -> frozenset[int]:
        """Return every end-of-sequence id that any file declares. Chat models have several."""
        declared = [tokenizer.eos_token_id]
        declared += [getattr(c, "eos_token_id", None) for c in (config, config.get_text_config())]
        if defaults := self.file("generation_config.json"):
            with self._explained(defaults.name):
                declared.append(json.loads(defaults.read_bytes()).get("eos_token_id"))
        lists = [ids if isinstance(ids, list | tuple) else [ids] for ids in declared]
        return frozenset(token for ids in lists for token in ids if token is not None)

    def file(self, name: str, *, ask: bool = True) -> Path | None:
        """Return the path of one of the model's files, or None. A failed download is an error."""
        if self.is_folder:
            return path if (path := Path(self.name, name)).is_file() else None
        with self._explained(name):
            return hub_files.download(self.name, self.revision, name, ask=ask)

    def model(self, dtype: torch.dtype | None, device: torch.device, *, auto: Any = None) -> Model:
        """Load the model, in evaluation mode so that dropout cannot change its logprobs.

        With no `dtype` it keeps the dtype of its files, which on the CPU are then memory-mapped.
        `auto` overrides the transformers class that loads it.
        """
        config = self.config()
        # With `ignore_mismatched_sizes`, mismatches go to the report, which is checked below.
        options: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        if method := quantisation(config):
            dequantising = getattr(transformers, _DEQUANTISED[method])
            options["quantization_config"] = dequantising(dequantize=True)
        load = functools.partial(_read_model, auto or _auto_class(config))
        model, report = self._load(load, "weights", dtype=dtype or "auto", **options)
        _require_every_weight(self.name, report)
        model = model.to(device).eval()
        if getattr(model.config, "tie_word_embeddings", False):
            _retie(model, self.name)
        between_layers(model, heartbeat.beat)
        return model

    def _load(self, load: Callable[..., Any], what: str, **options: Any) -> Any:
        options |= {"revision": self.revision, "trust_remote_code": False}
        with quiet_transformers(), self._explained(what):
            if not self.is_folder:
                try:  # a model that is on disk needs no network
                    return load(self.name, local_files_only=True, **options)
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    logger.debug(f"the cache lacks the {what} of {self.name}", exc_info=True)
            return load(self.name, **options)

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        """Turn a failure to load `what` into an `InputError` that names the model."""
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, SafetensorError, *hub_files.ERRORS) as error:
            at = f" at revision {self.revision}" if self.revision else ""
            reason = " ".join(str(error).split())
            if "trust_remote_code" in reason:
                reason = (
                    "it needs code of its own, which Headrace does not run; "
                    "name a checkpoint of an architecture that transformers has"
                )
            message = f"llm.model: cannot load the {what} of {self.name}{at}: {reason}"
            raise InputError(message) from None


def quantisation(config: Any) -> str | None:
    """Return the method by which a checkpoint's weights are quantised, or None."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            return str(settings.get("quant_method", "an unnamed method"))
    return None


def hub_credentials() -> dict[str, str]:
    """Return the driver's hub token as environment variables, since other nodes lack its login."""
    token = huggingface_hub.get_token()
    return {"HF_TOKEN": token} if token else {}


def compute_dtype(setting: str, device: torch.device) -> torch.dtype:
    """Resolve `llm.dtype`. "auto" is bfloat16 on a GPU that supports it, and otherwise float32."""
    if setting == "auto":
        is_cuda = device.type == "cuda"
        native = is_cuda and torch.cuda.get_device_capability(device) >= _BFLOAT16_CAPABILITY
        return torch.bfloat16 if native else torch.float32
    return torch.bfloat16 if setting == "bfloat16" else torch.float32


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Turn off transformers' progress bars, which would garble Headrace's."""
    enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers_logging.enable_progress_bar()


def file_buckets(tensors: NamedTensors, limit: int) -> Iterator[dict[str, torch.Tensor]]:
    """Divide tensors among safetensors files. Each ends at the tensor that reaches `limit` bytes.

    A bucket is emptied when the next is asked for, so that only one is ever in CPU memory.
    """
    bucket: dict[str, torch.Tensor] = {}
    addresses, size = set[int](), 0
    for name, tensor in tensors:
        tensor = tensor.cpu().contiguous()
        if size >= limit or tensor.data_ptr() in addresses:  # a file cannot hold a tensor twice
            yield bucket
            bucket.clear()
            addresses, size = set(), 0
        bucket[name] = tensor
        addresses.add(tensor.data_ptr())
        size += tensor.nbytes
    if bucket:
        yield bucket


def _auto_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    is_decoder = is_multimodal(config) and not config.is_encoder_decoder
    if is_decoder and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return None


def _read_model(auto: Any, name: str, **options: Any) -> Any:
    # The search for an adapter has options of its own, and would ask the hub about a cached model.
    search = {"local_files_only": options.get("local_files_only", False)}
    return auto.from_pretrained(name, adapter_kwargs=search, **options)


def _read_tokenizer(name: str, **options: Any) -> Any:
    # With mistral-common installed, the default is a tokenizer that has no chat template.
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **options)
    # With its files missing, transformers makes an empty tokenizer and does not complain.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise OSError("it has no tokenizer files")
    return tokenizer


def _require_every_weight(name: str, report: dict[str, Any]) -> None:
    """Raise if a weight did not load. transformers would fill it at random, and only log that."""
    if missing := report["missing_keys"]:
        unused = report["unexpected_keys"]
        raise InputError(
            f"llm.model: the checkpoint {name} lacks {len(missing)} of the model's weights, such "
            f"as {min(missing)}"
            + (f", and has {len(unused)} others, such as {min(unused)}" if unused else "")
            + "; save it again with save_pretrained, from the causal model with no wrapper"
        )
    if mismatched := report["mismatched_keys"]:
        key, stored, wanted = min(mismatched)
        raise InputError(
            f"llm.model: in the checkpoint {name}, {key} has the shape {tuple(stored)}, and its "
            f"config.json means {tuple(wanted)}; use the config that the weights were saved with"
        )


def _retie(model: Model, name: str) -> None:
    """Tie the head to the embedding again, since moving a model between devices can untie it."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is embedding.weight:
        return
    if not torch.equal(head.weight, embedding.weight):
        raise InputError(
            f"llm.model: {name} says tie_word_embeddings, but stores a head that differs from its "
            'embedding; set "tie_word_embeddings": false in its config.json'
        )
    head.weight = embedding.weight

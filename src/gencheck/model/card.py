"""Everything that a model's small files say about how it generates."""

import re
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordLevel

from gencheck.model import gguf_declarations
from gencheck.model.chat_format import learn_chat_format
from gencheck.model.gguf_file import GgufFile, is_gguf, read_gguf
from gencheck.model.gguf_tokenizer import tokenizer_of
from gencheck.model.hub import (
    ADAPTER_CONFIG,
    MISTRAL_TOKENIZERS,
    cached_folder,
    has_weights,
    is_path,
    quieten_libraries,
    small_files_folder,
)
from gencheck.model.image_files import UnusableImage
from gencheck.model.processor import Processor
from gencheck.model.template import ChatTemplate, TemplateRefuses
from gencheck.model.turns import TurnWriter
from gencheck.model.vocabulary import Vocabulary
from gencheck.records.chat_format import ChatFormat
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError, NoSuchModel, first_line
from gencheck.records.files import read_json, read_text, require_readable
from gencheck.records.image import ImageChange, ProcessorInput
from gencheck.records.message import Message
from gencheck.records.miniature import MARKER, Miniature
from gencheck.records.request import NEUTRAL, Request

TEMPLATE_SOURCE = "the chat template"
THRESHOLD = re.compile(r"chunk_size$|floor_scale|index_topk|window_size$")
"""Fields of a config that are lengths, besides the sliding window."""

_RENDERED_IN_CODE = ("gpt_oss", "deepseek_v32", "deepseek_v4", "kimi_k3")
_ANSWER = "Zebra"
_NO_TOKEN = 2**21
_TURN_MARKER = re.compile(r"<\|[^|<>\s]+\|>|\[INST\]|<start_of_turn>|<｜[^｜]+｜>")


@dataclass(frozen=True)
class Rope:
    base: float
    scaling: str | None
    """`linear`, `yarn`, `llama3`, `longrope` and so on."""
    factor: float | None
    trained_length: int | None


@dataclass
class ModelCard:
    name: str
    folder: Path
    config: dict[str, Any]
    tokenizer_config: dict[str, Any]
    generation_config: dict[str, Any] = field(default_factory=dict)
    gguf: GgufFile | None = None
    trust_remote_code: bool = False
    today: datetime | None = None
    """The date that the chat template is told, if not the real one."""
    adapted: str | None = None
    """For a LoRA adapter: the model that it changes, whose files are in `folder`."""
    tokenizer_folder: Path | None = None
    """An adapter may bring its own tokenizer."""

    @property
    def is_adapter(self) -> bool:
        return self.adapted is not None

    @property
    def base_name(self) -> str:
        return self.adapted or self.name

    @property
    def lacks_weights(self) -> bool:
        """They are on Hugging Face, and not on this machine."""
        return not (self.gguf or is_path(self.base_name) or has_weights(self.folder))

    @cached_property
    def miniature(self) -> Miniature | None:
        if self.gguf or not (file := self.folder / MARKER).is_file():
            return None
        try:
            return Miniature.model_validate(read_json(file))
        except ValidationError:
            raise GencheckError(f"{file} is damaged; make the miniature again.") from None

    def declared(self, *names: str) -> Any:
        """The first of these settings that the text model's configuration has."""
        config = self.config | (self.config.get("text_config") or {})
        return next((config[name] for name in names if config.get(name) is not None), None)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self.gguf:
            return Vocabulary(tokenizer_of(self.gguf))
        file = (self.tokenizer_folder or self.folder) / "tokenizer.json"
        try:
            # AutoTokenizer may rebuild the tokenizer and lose parts of it, so the file comes first.
            if file.is_file():
                return Vocabulary(Tokenizer.from_str(read_text(file)))
            if (file.parent / "tiktoken.model").is_file():  # It lacks the rule that splits words, which is in code.
                raise GencheckError(
                    f"{self.name} has its tokenizer only as tiktoken.model, which transformers converts wrongly; "
                    "add a tokenizer.json to a copy of its folder, or use --no-reference without --model."
                )
            vocabulary = Vocabulary(self.auto_tokenizer().backend_tokenizer)
            if vocabulary.size > len(vocabulary.added):
                return vocabulary
            raise ValueError("it has no vocabulary")
        except GencheckError:
            raise
        except Exception as error:
            raise GencheckError(
                f"Cannot load the tokenizer of {self.name} ({first_line(error, 100)}); add a sound tokenizer.json."
            ) from None

    def with_added_tokens_only(self) -> Self:
        """For a model whose vocabulary is missing. Its special tokens are listed in tokenizer_config.json too."""
        listed = self.tokenizer_config.get("added_tokens_decoder") or {}
        names = {entry["content"]: int(token) for token, entry in listed.items()}
        tokenizer = Tokenizer(WordLevel(names | {"": _NO_TOKEN}, unk_token=""))
        for entry in listed.values():
            tokenizer.add_tokens([AddedToken(entry["content"], special=entry.get("special", True), normalized=False)])
        other = replace(self)
        other.vocabulary = Vocabulary(tokenizer)
        other.vocabulary.size = max([self.declared("vocab_size") or 0, *(token + 1 for token in names.values())])
        return other

    @cached_property
    def processor(self) -> Processor | None:
        """None if the model takes no images."""
        if not self.template or not any(name.startswith(("vision_", "visual")) for name in self.config):
            return None
        return Processor(self.folder, self.vocabulary, trust_remote_code=self.trust_remote_code)

    def auto_tokenizer(self) -> Any:
        quieten_libraries()
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    def token_named(self, name: str) -> str | None:
        """Such as `eos_token`."""
        token = self.tokenizer_config.get(name)
        return token.get("content") if isinstance(token, dict) else token

    @cached_property
    def template(self) -> ChatTemplate | None:
        source = self.tokenizer_config.get("chat_template")
        named = {e.get("name"): e["template"] for e in source} if isinstance(source, list) else {"default": source}
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        tokens = {name: token for name in names if (token := self.token_named(name))}
        return ChatTemplate(usual, tokens, named.get("tool_use")) if (usual := named.get("default")) else None

    def is_rendered_in_code_by(self, engine: EngineInfo) -> bool:
        """By harmony, mistral-common or DeepSeek's own encoder, none of which writes quite what a template does."""
        if not engine.renders_in_code or (self.miniature and not self.miniature.has_own_tokenizer):
            return False
        has_mistrals_tokenizer = any(any(self.folder.glob(name)) for name in MISTRAL_TOKENIZERS)
        return has_mistrals_tokenizer or str(self.config.get("model_type")).startswith(_RENDERED_IN_CODE)

    def chats_on(self, engine: EngineInfo | None) -> bool:
        return bool(self.template or (engine and self.is_rendered_in_code_by(engine)))

    @cached_property
    def chat_format(self) -> ChatFormat:
        special = [self.vocabulary.added[token] for token in self.vocabulary.special]
        return learn_chat_format(self.template, [*self.end_tokens.values()], special) if self.template else ChatFormat()

    def turn_writer(self, arguments: Mapping[str, Any]) -> TurnWriter:
        """For the replies to a chat with these template arguments."""
        assert self.template, "a chat is rendered before its reply is"
        return TurnWriter(self.template, [*self.end_tokens.values()], arguments, self.chat_format.reasoning)

    @cached_property
    def bos_id(self) -> int | None:
        named = self.vocabulary.id_of(self.token_named("bos_token"))
        return self.declared("bos_token_id") if named is None else named

    @cached_property
    def pad_id(self) -> int | None:
        named = self.vocabulary.id_of(self.token_named("pad_token"))
        return self.declared("pad_token_id") if named is None else named

    @cached_property
    def adds_bos(self) -> bool:
        by_file = self.vocabulary.encode("a", add_special=True)[:1] == [self.bos_id]
        return by_file or (self.tokenizer_config.get("add_bos_token") is True and self.bos_id is not None)

    @cached_property
    def end_ids_by_source(self) -> dict[str, list[int]]:
        sources = {
            "generation_config.json": self.generation_config.get("eos_token_id"),
            "config.json": None if self.gguf else self.config.get("eos_token_id", self.declared("eos_token_id")),
            "the tokenizer": None if self.gguf else self.vocabulary.id_of(self.token_named("eos_token")),
            "the GGUF file": gguf_declarations.end_ids_of(self.gguf) if self.gguf else None,
        }
        listed = {source: ids if isinstance(ids, list) else [ids] for source, ids in sources.items()}
        closing = self._turn_closing()
        listed[TEMPLATE_SOURCE] = ([t for t in closing if any(t in ids for ids in listed.values())] or closing)[:1]
        valid = {
            s: [i for i in ids if isinstance(i, int) and 0 <= i < self.vocabulary.size] for s, ids in listed.items()
        }
        # An architecture's default id is often left in config.json, where it names an ordinary token.
        if any(ids for source, ids in valid.items() if source != "config.json"):
            valid["config.json"] = [token for token in valid["config.json"] if token in self.vocabulary.added]
        return {source: ids for source, ids in valid.items() if ids}

    @cached_property
    def end_tokens(self) -> dict[int, str]:
        ids = sorted({token for ids in self.end_ids_by_source.values() for token in ids})
        return {token: self.vocabulary.decode([token]) for token in ids}

    def _turn_closing(self) -> list[int]:
        """The special tokens that close a reply. Some templates add an EOS token after the last turn alone."""
        question = Message(role="user", content="Name an animal.")
        chat = [question, Message(role="assistant", content=_ANSWER)]
        last, earlier = (
            self._special_tokens_after_the_answer(chat),
            self._special_tokens_after_the_answer([*chat, question]),
        )
        return [token for token in last if token in earlier] or last[:1]

    def _special_tokens_after_the_answer(self, chat: list[Message]) -> list[int]:
        try:
            text = self.template.render(chat, generation_prompt=False) if self.template else ""
        except TemplateRefuses:
            return []
        _, found, closing = text.rpartition(_ANSWER)
        tokens = self.vocabulary.encode_continuation(closing.lstrip()) if found else []
        return list(takewhile(self.vocabulary.added.__contains__, tokens))

    @property
    def context_length(self) -> int | None:
        return self.declared("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")

    @property
    def window(self) -> int | None:
        window = None if self.declared("use_sliding_window") is False else self.declared("sliding_window")
        return window or self.declared("attention_chunk_size")

    @property
    def thresholds(self) -> set[int]:
        """The lengths past which the model computes in another way."""
        config = self.config | (self.config.get("text_config") or {})
        values = [self.window, *(value for name, value in config.items() if THRESHOLD.search(name))]
        rope = self.declared("rope_parameters", "rope_scaling") or {}
        if self.rope and (self.rope.scaling == "longrope" or rope.get("llama_4_scaling_beta")):
            values.append(self.rope.trained_length)
        return {value for value in values if type(value) is int and value > 0}

    @cached_property
    def rope(self) -> Rope | None:
        parameters = self.declared("rope_parameters", "rope_scaling") or {}
        parameters = parameters.get("full_attention") or parameters
        base = parameters.get("rope_theta") or self.declared("rope_theta", "rotary_emb_base")
        if (base := base or self._default_rope_base()) is None:
            return None
        kind = parameters.get("rope_type") or parameters.get("type") or "default"
        if self.gguf and "rope_freqs.weight" in self.gguf.tensors:
            kind = "llama3"
        trained = parameters.get("original_max_position_embeddings") or self.declared(
            "original_max_position_embeddings"
        )
        scaling = {"default": None, "su": "longrope"}.get(kind, kind)
        return Rope(float(base), scaling, parameters.get("factor"), trained)

    def _default_rope_base(self) -> float | None:
        """A config.json may leave out what is its architecture's default."""
        if self.gguf or self.declared("n_positions"):  # GPT-2's family has learnt positions.
            return None
        quieten_libraries()
        from transformers import AutoConfig

        try:
            parameters = (
                AutoConfig.from_pretrained(self.folder, trust_remote_code=False).get_text_config().rope_parameters
            )
            return float((parameters.get("full_attention") or parameters)["rope_theta"])
        except Exception:  # It has no rotary embedding, or one that only its own code knows.
            return None

    @property
    def sampling_defaults(self) -> dict[str, float]:
        """Those that change what an engine does if it applies them."""
        neutral = NEUTRAL | {"temperature": 1.0}
        declared = {name: self.generation_config.get(name) for name in neutral}
        return {name: value for name, value in declared.items() if value not in (None, neutral[name])}

    def is_templated(self, text: str) -> bool:
        special = (self.vocabulary.added[token] for token in self.vocabulary.special)
        return bool(_TURN_MARKER.search(text)) or any(name in text for name in special)

    def on(self, day: datetime) -> Self:
        other = copy(self)
        other.today = day
        return other

    def render(self, messages: list[Message], arguments: Mapping[str, Any] = {}) -> str:
        if not self.template:
            raise TemplateRefuses(f"{self.name} has no chat template; send raw prompts instead of chats.")
        return self.template.render(messages, arguments, today=self.today)

    def as_raw_prompt(self, messages: list[Message], arguments: Mapping[str, Any] = {}) -> str:
        """The chat as text for an engine that adds the BOS token itself."""
        text = self.render(messages, arguments)
        return text.removeprefix(self.token_named("bos_token") or "") if self.adds_bos else text

    def encode_raw(self, text: str) -> list[int]:
        ids = self.vocabulary.encode(text)
        needs_bos = self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]
        return [self.bos_id, *ids] if needs_bos else ids  # type: ignore[list-item]

    def count_tokens(self, text: str) -> int:
        return len(self.encode_raw(text))

    def processor_input(self, request: Request, change: ImageChange) -> ProcessorInput:
        return ProcessorInput(self.render(request.messages or [], request.template_arguments), request.images, change)

    def prompt_ids(self, request: Request, change: ImageChange = ImageChange()) -> list[int]:  # noqa: B008 - frozen
        """The tokens that the model should see."""
        if request.images:
            if not self.processor:
                step = "give its source as --model" if self.gguf else "check --model"
                raise UnusableImage(f"{self.name} has no image processor; {step}.", "image")
            return list(self.processor.ids(self.processor_input(request, change)))
        if request.prompt_ids:
            return request.prompt_ids
        if request.messages:
            return self.vocabulary.encode(self.render(request.messages, request.template_arguments))
        return self.encode_raw(request.prompt or "")


def require_model(name: str | None) -> None:
    """Refuses a mistyped name. Whatever else is wrong with the model shows when it is read."""
    if name and is_gguf(name):
        require_readable(Path(name).expanduser())
    elif name and not cached_folder(name):
        try:
            small_files_folder(name)
        except GencheckError as error:
            if isinstance(error, NoSuchModel):
                raise


def read_card(name: str, *, trust_remote_code: bool = False) -> ModelCard:
    """From a Hugging Face name, a folder or a GGUF file. It fetches no weights."""
    if is_gguf(name):
        file = read_gguf(Path(name).expanduser())
        config, tokenizer_config = gguf_declarations.config_of(file), gguf_declarations.tokenizer_config_of(file)
        return ModelCard(name, file.path.parent, config, tokenizer_config, gguf=file)
    folder = small_files_folder(name, with_code=trust_remote_code)
    if not (folder / "config.json").is_file():
        return _adapter_card(name, folder, trust_remote_code)
    config, generation = _optional_json(folder / "config.json"), _optional_json(folder / "generation_config.json")
    if config.get("is_encoder_decoder"):
        raise GencheckError(f"{name} is an encoder-decoder model; gencheck judges causal language models only.")
    return ModelCard(name, folder, config, _tokenizer_config(folder), generation, trust_remote_code=trust_remote_code)


def _adapter_card(name: str, folder: Path, trust_remote_code: bool) -> ModelCard:
    base = _optional_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    try:
        if not isinstance(base, str) or not (small_files_folder(base) / "config.json").is_file():
            raise GencheckError("it names no whole model")
    except GencheckError as error:
        raise GencheckError(
            f"The base model of the adapter {name} cannot be read ({first_line(error).partition(';')[0]}); "
            f"correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        ) from None
    card = read_card(base, trust_remote_code=trust_remote_code)
    return replace(
        card,
        name=name,
        adapted=base,
        tokenizer_config=card.tokenizer_config | _tokenizer_config(folder),
        tokenizer_folder=folder if (folder / "tokenizer.json").is_file() else None,
    )


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    config = {
        **_optional_json(folder / "special_tokens_map.json"),
        **_optional_json(folder / "chat_template.json"),
        **_optional_json(folder / "tokenizer_config.json"),
    }
    template = folder / "chat_template.jinja"
    return config | ({"chat_template": read_text(template)} if template.is_file() else {})


def _optional_json(path: Path) -> dict[str, Any]:
    content = read_json(path) if path.is_file() else {}
    if not isinstance(content, dict):
        raise GencheckError(f"{path} does not hold a JSON object; download the model again.")
    return content

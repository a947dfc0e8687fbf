"""Reads a vocabulary, and lists the pipelines that the engines' loaders may put it behind."""

import json
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

from kvindex.errors import NoTokenizerError
from kvindex.tokenization.backend import ENGINE_CAN
from kvindex.tokenization.classes import (
    MARK_SPACES,
    SPLIT_AFTER_SPACES,
    Pipeline,
    class_pipeline,
    in_sequence,
    split_on,
    steps,
)
from kvindex.tokenization.files import ModelFiles, TokenFlags, read_json, read_text, token_flags
from kvindex.tokenization.library import parse
from kvindex.tokenization.pieces import read_pieces
from kvindex.tokenization.profiles import (
    ALL,
    FILE_PIPELINE,
    NAMED_CLASS_PIPELINE,
    SGLANG_0_5,
    SGLANG_1_0,
    VLLM,
    Profiles,
)

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_LETTERS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s|"
_MISTRAL_PATTERN = (
    _LETTERS % ("*", "+")
    + _LETTERS % ("+", "*")
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Vocabulary:
    """The tokens and merges of `tokenizer.json`, or of the older files that it replaced."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.path = files.folder / "tokenizer.json"
        self.has_pipeline = self.path.exists()
        """Whether the files have a pipeline of their own. If not, their class's stands in for it."""
        self._tables: dict[str, msgspec.Raw]
        self._whole_pieces: list[dict[str, Any]] | None = None
        if not self.has_pipeline:
            self._read_older_files()
            self.source = msgspec.json.encode((self.pipeline, self._tables))
            return
        self.source = read_text(self.path).encode()
        try:
            fields = _FIELDS.decode(self.source)
            model = _FIELDS.decode(fields.pop("model", b"null"))
            self._tables = {key: model.pop(key) for key in ("vocab", "merges") if key in model}
            self.pipeline: Pipeline = json.loads(msgspec.json.encode(fields | {"model": model}))
        except (ValueError, RecursionError) as error:
            raise NoTokenizerError(f"{self.path} is broken: {error}") from None

    @property
    def has_merges(self) -> bool:
        return "merges" in self._tables

    def build(self, pipeline: Pipeline) -> Tokenizer:
        """Put the vocabulary behind a pipeline. Raises ValueError if they do not fit."""
        tokenizer = _parse(pipeline, self._tables)
        if missing := self.missing_tokens(pipeline):
            tokenizer.add_tokens([AddedToken(text, **flags) for text, flags in missing])
        return tokenizer

    def missing_tokens(self, pipeline: Pipeline) -> list[tuple[str, TokenFlags]]:
        """Return the tokens that the other files add to a pipeline, or give other flags."""
        own = _own_tokens(pipeline)
        return [
            (text, flags) for text, flags in self.added_tokens(pipeline).items() if own.get(text) != flags
        ]

    def added_tokens(self, pipeline: Pipeline) -> dict[str, TokenFlags]:
        """Return the tokens that are matched before a pipeline runs."""
        return self.files.added_to(_own_tokens(pipeline), pipeline.get("class"), self._whole_pieces)

    def pipelines(self) -> list[tuple[Profiles, Pipeline]]:
        """List the different pipelines, each with the profiles that have it. The files' own is first.

        Of the two other options of a profile, one is what its engine's loader builds today. The last is what
        a loader with other tables would build.
        """
        classes, own = self.files.classes, self.pipeline
        picked = self._of_class(classes.picked)
        named = self._of_class(classes.named)
        others = [] if classes.are_unused else [named, self._of_class(classes.of_type)]
        if _is_byte_level(own) and classes.picked == "Llama":
            picked = own  # Since transformers 5.27, as that class would lose every space.
        by_sglang = named if picked is own else picked  # It tries the named class before it does without.
        if self.files.tokenizer_config.get("fix_mistral_regex") is True and picked.get("pre_tokenizer"):
            others.insert(0, picked)
            picked = by_sglang = _with_mistral_pattern(picked)
        found = {self._essence(own): (FILE_PIPELINE, own)}
        for engine, built in (
            (VLLM, picked),
            (SGLANG_1_0, _restored(by_sglang, own, "pre_tokenizer", "decoder", "normalizer")),
            (SGLANG_0_5, _restored(by_sglang, own, "pre_tokenizer", "decoder")),
        ):
            taken = (self._essence(own), self._essence(built))
            last = next((each for each in others if self._essence(each) not in taken), built)
            rest = ALL & ~FILE_PIPELINE & ~NAMED_CLASS_PIPELINE
            for option, pipeline in ((NAMED_CLASS_PIPELINE, built), (rest, last)):
                profiles, first = found.get(essence := self._essence(pipeline), (0, pipeline))
                found[essence] = (profiles | engine & option, first)
        return list(found.values())

    def _of_class(self, name: str | None) -> Pipeline:
        """Return a class's pipeline, or the files' own if the class is made for another kind of model."""
        own, files = self.pipeline, self.files
        if name is None or not self.has_pipeline:
            return own
        pipeline = self._class_pipeline(name, own)
        kind = "BPE" if "merges" in self._tables else "Unigram" if "unk_id" in own["model"] else "WordPiece"
        if pipeline["model"]["type"] != own["model"].get("type", kind):
            return own
        try:
            self._essence(own | pipeline)
        except ValueError:  # The library cannot run it, as with a prefix space before every word.
            return own
        # A class takes no added tokens from `tokenizer.json` if `tokenizer_config.json` lists them.
        is_kept = files.listed_tokens is None or _own_tokens(own).keys() <= files.added_to({}, name).keys()
        return own | pipeline | ({} if is_kept else {"added_tokens": []})

    def _class_pipeline(self, name: str, own: Pipeline) -> Pipeline:
        unknown = self.files.special_tokens_with(name).get("unk_token")
        return class_pipeline(name, self.files.tokenizer_config, unknown, own) | {"class": name}

    def _essence(self, pipeline: Pipeline) -> str:
        """Describe a pipeline so that two spellings of it come out equal."""
        starts = {key: bytes(memoryview(table)[:1]) for key, table in self._tables.items()}
        stubs: dict[str, Any] = {key: [] if table.startswith(b"[") else {} for key, table in starts.items()}
        if (unknown := pipeline["model"].get("unk_id")) is not None:
            stubs["unk_id"] = None  # It would have to be in the vocabulary.
        read = json.loads(_parse(pipeline | {"added_tokens": []}, stubs).to_str())
        model = {key: value for key, value in (read["model"] | {"unk_id": unknown}).items() if value}
        if model.get("byte_fallback"):  # Then nothing is unknown.
            model |= {"unk_token": None, "fuse_unk": None}
        parts = [steps(read.get(key)) for key in ("normalizer", "piece_normalizer", "pre_tokenizer")]
        if parts == [[MARK_SPACES], [], [SPLIT_AFTER_SPACES]]:  # No space is left to split at.
            parts[-1] = []
        return json.dumps([model, parts, self.added_tokens(pipeline)], sort_keys=True)

    def _read_older_files(self) -> None:
        folder, classes = self.files.folder, self.files.classes
        tables: dict[str, Any]
        # Without this class, each version of transformers builds another pipeline from such a model.
        has_pieces = classes.picked == "Llama" and (folder / "tokenizer.model").exists()
        if has_pieces:
            self.path, kind = folder / "tokenizer.model", "BPE"
            vocab, merges, self._whole_pieces = read_pieces(self.path)
            tables = {"vocab": vocab, "merges": merges}
        elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
            self.path, kind = folder / "vocab.json", "BPE"
            tables = {"vocab": read_json(self.path), "merges": _read_merges(folder / "merges.txt")}
        elif (folder / "vocab.txt").exists():
            self.path, kind = folder / "vocab.txt", "WordPiece"
            lines = read_text(self.path).removesuffix("\n").split("\n")
            tables = {"vocab": {line.rstrip(): i for i, line in enumerate(lines)}}
        else:
            raise NoTokenizerError(f"{folder} has {_what_it_lacks(self.files)}; {ENGINE_CAN}")
        name = classes.picked or classes.named
        pipeline = self._class_pipeline(name, {}) if name else None
        lacks_pieces = name in ("Llama", "Gemma") and not has_pieces
        if pipeline is None or pipeline["model"]["type"] != kind or lacks_pieces:
            raise NoTokenizerError(
                f"{self.path} does not say how to split a text, and neither does a tokenizer_class that "
                f"kvindex knows; add a tokenizer.json, or {ENGINE_CAN}"
            )
        self.pipeline = pipeline
        self._tables = {key: msgspec.Raw(msgspec.json.encode(table)) for key, table in tables.items()}


def _read_merges(path: Path) -> list[list[str]]:
    merges = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip(" \t") and not line.startswith("#version"):
            merges.append(line.rstrip(" \t").split(" "))
            if len(merges[-1]) != 2:
                raise NoTokenizerError(f"{path}: line {number} is not two tokens with a space between them")
    return merges


def _what_it_lacks(files: ModelFiles) -> str:
    for name in ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"):
        if files.has(name):
            return f"only {name}, which is not enough here; save_pretrained makes a tokenizer.json of it"
    return "no tokenizer.json, no vocab.json with merges.txt, no vocab.txt and no tiktoken.model"


def _parse(pipeline: Pipeline, tables: dict[str, Any]) -> Tokenizer:
    fields = {"version": "1.0"} | pipeline | {"model": pipeline["model"] | tables}
    fields.pop("class", None)
    return parse(msgspec.json.encode(fields).decode())


def _own_tokens(pipeline: Pipeline) -> dict[str, TokenFlags]:
    return {token["content"]: token_flags(token) for token in pipeline.get("added_tokens") or ()}


def _is_byte_level(pipeline: Pipeline) -> bool:
    return any(step.get("type") == "ByteLevel" for step in steps(pipeline.get("pre_tokenizer")))


def _restored(built: Pipeline, own: Pipeline, *parts: str) -> Pipeline:
    """Return what SGLang makes of a class's pipeline: it puts back parts of a file of another kind."""
    theirs, ours = built.get("pre_tokenizer"), own.get("pre_tokenizer")
    if theirs and ours and theirs["type"] != ours["type"]:
        return built | {part: own.get(part) for part in parts}
    return built


def _with_mistral_pattern(pipeline: Pipeline) -> Pipeline:
    current = pipeline["pre_tokenizer"]
    rest = current["pretokenizers"][1:] if current["type"] == "Sequence" else [current]
    return pipeline | {"pre_tokenizer": in_sequence(split_on(_MISTRAL_PATTERN), *rest)}

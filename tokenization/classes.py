"""What the tokenizer classes of transformers do, and which of them its loader picks for a model.

A class keeps the vocabulary and merges of `tokenizer.json`, and puts its own pipeline in place of the file's.
The tables hold what transformers 5.19 and 5.27 agree on. A model type that they lack may get any class.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

Pipeline: TypeAlias = dict[str, Any]
"""A `tokenizer.json` without the vocabulary and the merges. Under `class` is the class that made it."""

_TYPES_WITHOUT_CLASS = """
    arctic aria cohere_asr deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5 ernie4_5_moe flex_olmo
    fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe gpt_bigcode granite granitemoe granitemoehybrid
    granitemoeshared h2ovl_chat hyperclovax hyperclovax_vlm internlm2 jamba kimi_k25 kimi_linear llava
    llava_next mimo_v2_flash minicpm3 minicpmv minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3 mistral
    mistral3 mixtral modernbert modernbert-decoder molmo molmo2 nemotron olmo2 olmo3 olmo_hybrid opencua
    paddleocr_vl persimmon phi3 phi3_v phimoe pixtral smolvlm stablelm step3_vl vipllava voxtral
"""
_TYPES_BY_CLASS = {
    "Bert": "bert distilbert electra ernie nomic_bert",
    "Cohere": "aya_vision cohere cohere2",
    "GPT2": "codegen dbrx gpt2 gpt_neo gptj hyperclovax_vision_v2 jais2 opt phi starcoder2",
    "GPTNeoX": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe",
    "Gemma": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma",
    "MPNet": "mpnet",
    "Qwen2": "internvl ovis2 qwen2 qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_moe"
    " qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe",
    "Qwen3_5": "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen4 qwen4_exp qwen4_moe",
    "Roberta": "bart roberta",
    "T5": "mt5 t5",
    "XLMRoberta": "gte jina_embeddings_v3 xlm-roberta",
}
_CLASS_OF_TYPE = {each: name for name, types in _TYPES_BY_CLASS.items() for each in types.split()}
_TYPES_THAT_OVERRULE = "hyperclovax_vision_v2 qwen2 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp"
"""These get their own class, whichever the files name."""

_END = "<|endoftext|>"
_ROBERTA_TOKENS = {"bos": "<s>", "eos": "</s>", "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
_DEFAULT_TOKENS = {
    "Bert": {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    "Cohere": {role: f"<{role.upper()}>" for role in ("unk", "sep", "pad", "cls")}
    | {"bos": "<BOS_TOKEN>", "eos": "<|END_OF_TURN_TOKEN|>", "mask": "<MASK_TOKEN>"},
    "GPT2": {"bos": _END, "eos": _END, "unk": _END},
    "GPTNeoX": {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"},
    "Gemma": {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "Llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "MPNet": _ROBERTA_TOKENS | {"unk": "[UNK]"},
    "Qwen2": {"eos": _END, "unk": _END, "pad": _END},
    "Qwen3_5": {"eos": _END, "unk": _END, "pad": _END},
    "Roberta": _ROBERTA_TOKENS | {"unk": "<unk>"},
    "T5": {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    "XLMRoberta": _ROBERTA_TOKENS | {"unk": "<unk>"},
}

_SPACE = "\u2581"
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
SPLIT_AFTER_SPACES = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}
_FROM_PIECES = [
    {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERNS = {
    "Qwen2": _QWEN_PATTERN % (r"\p{L}", r"\p{L}"),
    "Qwen3_5": _QWEN_PATTERN % (r"[\p{L}\p{M}]", r"\p{L}\p{M}"),
}


class Classes:
    """The classes that a model's files point to, by short names such as `GPT2`. None stands for no class."""

    def __init__(self, tokenizer_config: Mapping[str, Any], model_config: Mapping[str, Any]) -> None:
        model_type = str(model_config.get("model_type"))
        self.full_name = str(
            tokenizer_config.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
        )
        name = self.full_name.removesuffix("Fast").removesuffix("Tokenizer").replace("DistilBert", "Bert")
        self.named = name if name in _DEFAULT_TOKENS else None
        self.of_type = _CLASS_OF_TYPE.get(model_type)
        has_code = bool(tokenizer_config.get("auto_map"))
        self.are_unused = model_type in _TYPES_WITHOUT_CLASS.split() and not has_code
        """Whether the loader is known to keep the file's pipeline for this type of model."""
        is_overruled = not name or (model_type in _TYPES_THAT_OVERRULE.split() and not has_code)
        self.picked = None if self.are_unused else self.of_type if is_overruled else self.named


def default_tokens(name: str | None) -> dict[str, str]:
    """Return the special tokens that a class supplies where the files name none."""
    return {f"{role}_token": text for role, text in _DEFAULT_TOKENS.get(name or "", {}).items()}


def steps(part: Any) -> list[dict[str, Any]]:
    """Return a normalizer or a pre-tokenizer as a flat list."""
    if part and part.get("type") == "Sequence":
        return [step for each in part.get("normalizers", part.get("pretokenizers")) for step in steps(each)]
    return [part] if part else []


def split_on(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def in_sequence(*pre_tokenizers: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", "pretokenizers": list(pre_tokenizers)}


def class_pipeline(name: str, config: Mapping[str, Any], unknown: str | None, file: Pipeline) -> Pipeline:
    """Build a class's pipeline from the settings of `tokenizer_config.json` and the unknown token."""
    prefix = config.get("add_prefix_space")
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(prefix), "trim_offsets": True}
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": True}
    model: dict[str, Any] = {"type": "BPE"}
    normalizer: Any = {"type": "NFC"} if name in ("Cohere", "GPTNeoX", *_PATTERNS) else None
    pre_tokenizer, decoder = byte_level, byte_level
    match name:
        case "Qwen2" | "Qwen3_5":
            pre_tokenizer = in_sequence(split_on(_PATTERNS[name]), byte_level | {"use_regex": False})
        case "Cohere":
            pre_tokenizer = in_sequence({"type": "Digits", "individual_digits": True}, byte_level)
        case "Llama":
            scheme = "never" if prefix is False else "always" if config.get("legacy") else "first"
            model |= {"byte_fallback": True, "fuse_unk": True}
            pre_tokenizer = metaspace | {"prepend_scheme": scheme, "split": False}
            strip = {"type": "Strip", "content": " ", "start": int(scheme != "never"), "stop": 0}
            decoder = {"type": "Sequence", "decoders": [*_FROM_PIECES, strip]}
        case "Gemma":
            model |= {"byte_fallback": True, "fuse_unk": True}
            normalizer, pre_tokenizer = MARK_SPACES, SPLIT_AFTER_SPACES
            decoder = {"type": "Sequence", "decoders": _FROM_PIECES}
        case "Bert" | "MPNet":
            model = {
                "type": "WordPiece",
                "unk_token": unknown,
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            }
            normalizer = {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
                "strip_accents": config.get("strip_accents"),
                "lowercase": config.get("do_lower_case", True),
            }
            pre_tokenizer = {"type": "BertPreTokenizer"}
            decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
        case "T5" | "XLMRoberta":
            model = {"type": "Unigram", "unk_id": 2 if name == "T5" else 3}
            normalizer = next((s for s in steps(file.get("normalizer")) if s["type"] == "Precompiled"), None)
            is_bare = name == "XLMRoberta" and not config.get("add_prefix_space", True)
            decoder = metaspace | ({"prepend_scheme": "never"} if is_bare else {})
            pre_tokenizer = in_sequence({"type": "WhitespaceSplit"}, decoder)
    return {"model": model, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": decoder}

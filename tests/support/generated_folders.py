"""Small model folders, with their tokens and classes spread over the files in every way that models do."""

import json
import random

from tests.support.model_folders import amend

MERGES = 2500
TOKENS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<s>", "</s>", "<tool>", "<image>", "[Extra]"]
"""The first three are in the vocabulary."""
_TYPES = ["llama", "granite", "gpt2", "qwen2", "qwen3", "qwen3_5", "gpt_neox", "cohere", "phi3", "mistral"]
_CLASSES = ["GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizerFast", "CohereTokenizerFast"]
_CLASSES += ["PreTrainedTokenizerFast", "GPT2TokenizerFast", None]
_SPACE_CLASSES = ["LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer", "PreTrainedTokenizerFast"]
_SPACE = "\u2581"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_SPACE_PIPELINES = [
    {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": _SPACE}, _REPLACE]}},
    {
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": _SPACE,
            "prepend_scheme": "first",
            "split": False,
        }
    },
    {"normalizer": _REPLACE},
]
"""Those of Llama 2, Mistral and Gemma."""


def small_tokenizer(smol_folder):
    """The content of SmolLM2's `tokenizer.json`, with only its first merges."""
    tokenizer = json.loads((smol_folder / "tokenizer.json").read_text())
    model = tokenizer["model"]
    size = len(model["vocab"]) - len(model["merges"]) + MERGES
    model["vocab"] = {token: i for token, i in model["vocab"].items() if i < size}
    model["merges"] = model["merges"][:MERGES]
    return tokenizer


def in_sentencepiece_style(tokenizer, pipeline):
    """The same tokens with a visible space, and a token for each byte in place of the last merges."""
    model = json.loads(json.dumps(tokenizer["model"]).replace("\\u0120", "\\u2581"))
    tokens = [*list(model["vocab"])[:-256], *(f"<0x{byte:02X}>" for byte in range(256))]
    model |= {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": model["merges"][:-256]}
    model |= {"byte_fallback": True, "fuse_unk": True}
    empty = {"normalizer": None, "pre_tokenizer": None, "decoder": None}
    return tokenizer | empty | pipeline | {"model": model, "post_processor": adds_bos(TOKENS[0], 1)}


def write_older_vocabulary(folder, tokenizer):
    if "merges" not in tokenizer["model"]:
        (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in tokenizer["model"]["vocab"]))
        return
    (folder / "vocab.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
    merges = [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))


def adds_bos(token, token_id):
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": token, "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }


def write_random_folder(folder, tokenizer, seed):
    """Write a folder round the content of a small `tokenizer.json`."""
    rng = random.Random(seed)

    def sometimes(fields, share=0.3):
        return {name: value for name, value in fields.items() if rng.random() < share}

    def flags():
        return {"single_word": False, "normalized": False} | {
            flag: rng.random() < 0.2 for flag in ("lstrip", "rstrip")
        }

    def special_tokens(marks):
        def token():
            text = rng.choice(TOKENS)
            return text if rng.random() < 0.6 else {"content": text} | flags() | marks

        fields = sometimes({f"{role}_token": token() for role in ("bos", "eos", "pad", "unk")}, 0.5)
        extra = rng.choice([rng.sample(TOKENS, 2), {"image_token": rng.choice(TOKENS)}, [], {}])
        additional = rng.sample(TOKENS, rng.choice([0, 2, 2]))
        further = {"additional_special_tokens": additional, "extra_special_tokens": extra}
        return fields | sometimes(further | {"boi_token": rng.choice(TOKENS)}, 0.2)

    folder.mkdir()
    config = special_tokens({"__type": "AddedToken"})
    config |= sometimes({flag: rng.random() < 0.6 for flag in ("add_bos_token", "add_eos_token")})
    config |= sometimes({"split_special_tokens": True, "pad_token": None}, 0.1)
    if rng.random() < 0.25:
        write_older_vocabulary(folder, tokenizer)
        model_type, name = rng.choice(["llama", "gpt2", "qwen2"]), rng.choice(_CLASSES[:2])
    elif rng.random() < 0.3:
        amend(folder / "tokenizer.json", **in_sentencepiece_style(tokenizer, rng.choice(_SPACE_PIPELINES)))
        model_type, name = rng.choice(["llama", "mistral", "gemma3_text"]), rng.choice(_SPACE_CLASSES)
        config |= sometimes({flag: rng.random() < 0.5 for flag in ("legacy", "add_prefix_space")}, 0.5)
    else:
        changes = sometimes({"post_processor": adds_bos(TOKENS[0], 1)}) | sometimes({"post_processor": None})
        amend(folder / "tokenizer.json", **tokenizer | changes)
        model_type, name = rng.choice(_TYPES), rng.choice(_CLASSES)
    size = len(tokenizer["model"]["vocab"])
    new = {text: size + i for i, text in enumerate(rng.sample(TOKENS[3:], 2))}
    if rng.random() < 0.4:
        own = {
            token["content"]: token["id"] for token in tokenizer["added_tokens"][: rng.choice([2, 99, 99])]
        }
        config["added_tokens_decoder"] = {
            i: {"content": text, "special": rng.random() < 0.7} | flags() for text, i in (own | new).items()
        }
    if rng.random() < 0.5:
        amend(folder / "special_tokens_map.json", **special_tokens({}))
    if rng.random() < 0.4:
        amend(folder / "added_tokens.json", **new)
    if model_type == "gpt2" and name == "GPT2Tokenizer":
        config |= sometimes({"add_prefix_space": True})
    amend(folder / "tokenizer_config.json", **config, **({"tokenizer_class": name} if name else {}))
    amend(folder / "config.json", model_type=model_type)
    return folder

"""Model folders, built on the spot."""

import base64
import json

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.tokenization.backend import ModelSpec
from kvindex.tokenization.library import make_ready, parse
from kvindex.tokenization.segments import SegmentCache
from kvindex.tokenization.tokenizer import ModelTokenizer

BOS, EOS = 256, 257
DEEPSEEK_BOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"
DEEPSEEK_BOS_ID = 49152


def amend(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def load(folder, cache_bytes=2**20, **settings):
    return ModelTokenizer(folder, ModelSpec("m", **settings), SegmentCache(cache_bytes))


def encoder_with(folder, **changes):
    """The folder's vocabulary behind another pipeline, as a function from text to ids."""
    ready = make_ready(parse(json.dumps(json.loads((folder / "tokenizer.json").read_text()) | changes)))
    return lambda text: ready.encode(text, add_special_tokens=True).tolist()


def bytes_with_bos(folder):
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    amend(folder / "tokenizer_config.json", bos_token="<|turn|>", eos_token="<|end|>", add_bos_token=True)
    return folder


def deepseek_style(folder, byte_level_folder):
    """A byte-level vocabulary labelled as Llama's, whose BOS is a flag and not in the post-processor."""
    folder.mkdir(exist_ok=True)
    tokenizer = json.loads((byte_level_folder / "tokenizer.json").read_text())
    tokenizer["added_tokens"].append(
        tokenizer["added_tokens"][0] | {"id": DEEPSEEK_BOS_ID, "content": DEEPSEEK_BOS}
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    amend(
        folder / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizerFast",
        add_bos_token=True,
        add_eos_token=False,
        bos_token={"__type": "AddedToken", "content": DEEPSEEK_BOS},
        chat_template="{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}",
    )
    return folder


KIMI_MERGES = [b"he", b"ll", b"hell", b"hello", b" w", b"12", b"123", b"1234", b"oW"]
KIMI_SPECIAL = {"[BOS]": 265, "[EOS]": 266, "<|im_end|>": 267, "<|im_user|>": 268}


def kimi_style(folder):
    """A tiktoken vocabulary, a class that must never run, and a different EOS id in each of three files."""
    folder.mkdir(exist_ok=True)
    tokens = [*(bytes([byte]) for byte in range(256)), *KIMI_MERGES]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\n")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}"
    )
    amend(
        folder / "tokenizer_config.json",
        tokenizer_class="TikTokenTokenizer",
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        added_tokens_decoder={str(i): {"content": text, "special": True} for text, i in KIMI_SPECIAL.items()},
        bos_token="[BOS]",
        eos_token="[EOS]",
    )
    amend(folder / "config.json", text_config={"eos_token_id": 270})
    amend(folder / "generation_config.json", eos_token_id=[267, 266])
    return folder

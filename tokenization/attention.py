"""What a model's `config.json` says of the state that its layers keep."""

from typing import Any

import msgspec

_MOST_TOKENS = 2**20
_INNER = "thinker_config", "text_config", "llm_config", "language_config"
_LAYER_LISTS = "layer_types", "layers_block_type"
_RECURRENT_LAYERS = "mamba", "linear", "conv", "recurrent", "hybrid", "kda"
_RECURRENT_FIELDS = (
    *("mamba_d_state", "mamba_d_conv", "ssm_state_size", "ssm_cfg", "hybrid_override_pattern"),
    *("linear_attn_config", "linear_conv_kernel_dim", "conv_L_cache", "time_step_rank"),
)


class Attention(msgspec.Struct, frozen=True):
    """How a model's layers depart from full attention, and what they keep of a token."""

    has_mamba: bool = False
    """Some keep a recurrent state, as Mamba and linear attention do."""
    has_window: bool = False
    chunk_tokens: int = 0
    """The chunk of chunked local attention, if it has that."""
    replayed_tokens: int = 0
    """The window that vLLM computes again after a hit, if it does."""
    token_bytes: int = 0
    """A token's cache in 16 bits. 0 if the config does not tell, or some layers do not keep every token."""


def read_attention(config: dict[str, Any]) -> Attention | None:
    """Read a config, whatever its shape. None if it does not describe a model's layers."""
    model_type = str(config.get("model_type"))
    for name in _INNER:
        if isinstance(inner := config.get(name), dict):
            config = config | inner
    lists = [config.get(name) for name in _LAYER_LISTS]
    layers = {str(kind) for kinds in lists if isinstance(kinds, list) for kind in kinds}
    is_recurrent = any(word in kind for kind in layers for word in _RECURRENT_LAYERS)
    if not layers:
        is_recurrent = any(config.get(name) for name in _RECURRENT_FIELDS)
    window = _tokens(config.get("sliding_window")) or _tokens(config.get("sliding_window_size"))
    chunk = _tokens(config.get("attention_chunk_size"))
    has_window = any("sliding" in kind or "chunked" in kind for kind in layers)
    if layers != {"full_attention"} and config.get("use_sliding_window") is not False:
        length = _tokens(config.get("max_position_embeddings")) or _MOST_TOKENS
        has_window |= 0 < (window or chunk) < length
    if not (is_recurrent or has_window or "num_hidden_layers" in config):
        return None
    replayed = window if model_type.startswith("deepseek_v41") else 0
    token_bytes = 0 if is_recurrent or has_window else _token_bytes(config)
    return Attention(is_recurrent, has_window, chunk, replayed, token_bytes)


def _token_bytes(config: dict[str, Any]) -> int:
    """A layer keeps a key and a value for each KV head, or with latent attention one vector for all."""

    def size(name: str) -> int:
        return _tokens(config.get(name))

    heads = size("num_attention_heads")
    if size("kv_lora_rank"):
        numbers = size("kv_lora_rank") + size("qk_rope_head_dim")
    else:
        key = size("head_dim") or (heads and size("hidden_size") // heads)
        kv_heads = size("num_key_value_heads") or (1 if config.get("multi_query") else heads)
        numbers = kv_heads * (key + (size("v_head_dim") or key))
    return 2 * size("num_hidden_layers") * numbers


def _tokens(value: object) -> int:
    return value if type(value) is int and 0 < value <= _MOST_TOKENS else 0

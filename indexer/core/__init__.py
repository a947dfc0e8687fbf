"""The loops over tokens and blocks: compiled where the build had a C compiler, else in plain Python.

`plain.py` defines what each primitive does. `KVINDEX_CORE` (`compiled` or `python`) forces the choice.
"""

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING

from kvindex.errors import SettingError
from kvindex.indexer.core import plain


def _choose(wanted: str) -> ModuleType:
    if wanted not in ("", "compiled", "python"):
        raise SettingError(f"KVINDEX_CORE must be compiled or python, not {wanted!r}")
    if wanted == "python":
        return plain
    try:
        return importlib.import_module("kvindex.indexer.core.compiled")
    except ImportError as error:
        if wanted:
            raise SettingError(f"KVINDEX_CORE is compiled, but that core did not load: {error}") from error
        return plain


if TYPE_CHECKING:
    from kvindex.indexer.core import plain as _chosen
else:
    _chosen = _choose(os.environ.get("KVINDEX_CORE", ""))

NAME = _chosen.NAME
parse_json_ids = _chosen.parse_json_ids
match_head = _chosen.match_head
measure_json = _chosen.measure_json
parse_msgpack_ids = _chosen.parse_msgpack_ids
read_batch = _chosen.read_batch
gather_events = _chosen.gather_events
parse_msgpack_hashes = _chosen.parse_msgpack_hashes
receive_messages = _chosen.receive_messages
chain_keys = _chosen.chain_keys
Search = _chosen.Search
make_rows = _chosen.make_rows
sort_alike = _chosen.sort_alike
take = _chosen.take
bounds = _chosen.bounds
pass_over = _chosen.pass_over
tokens_with = _chosen.tokens_with
find_cheapest = _chosen.find_cheapest
draw = _chosen.draw
CopyTable = _chosen.CopyTable
HolderTable = _chosen.HolderTable

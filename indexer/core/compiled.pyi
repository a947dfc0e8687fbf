from indexer.core.plain import NAME as NAME
from indexer.core.plain import CopyTable as CopyTable
from indexer.core.plain import HolderTable as HolderTable
from indexer.core.plain import chain_keys as chain_keys
from indexer.core.plain import json_depth as json_depth
from indexer.core.plain import parse_json_ids as parse_json_ids
from indexer.core.plain import parse_msgpack_hashes as parse_msgpack_hashes
from indexer.core.plain import parse_msgpack_ids as parse_msgpack_ids

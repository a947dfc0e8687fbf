"""Replay recorded events offline, and check each prediction: python replay_capture.py CAPTURE.jsonl.gz

`kvindex replay --check` does this too, and knows every kind of line.
"""

import base64
import gzip
import json
import sys

import kvindex

index = kvindex.Index()
exact = asked = 0

with gzip.open(sys.argv[1], "rt") as capture:
    for line in map(json.loads, capture):
        if line["type"] == "message":
            index.apply(line["topic"], line["seq"], base64.b64decode(line["payload"]))
        elif line["type"] == "query":
            ranking = index.score(line["token_ids"], model=line["request"]["model"], pods=[line["pod"]])
            exact += ranking.pods[0].cached_tokens == line["cached_tokens"]
            asked += 1

print(f"{exact} of {asked} predictions equal the engine's answer")

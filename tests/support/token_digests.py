"""Prints the fingerprint and some ids of many models, to compare one environment's with another's."""

import hashlib
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from kvindex.tokenization.hub import find_folder
from tests.support.generated_folders import small_tokenizer, write_random_folder
from tests.support.model_folders import load
from tests.support.recorded import SMOL
from tests.support.texts import VOCABULARIES, awkward_text

NUM_GENERATED = 30


def describe(folder):
    tokenizer, rng = load(folder), random.Random(0)
    texts = [awkward_text(rng, [each.text for each in tokenizer.encoder.added]) for _ in range(50)]
    ids = [[encoder.encode(text) for text in texts] for _, encoder in tokenizer.encoders]
    return tokenizer.fingerprint, tokenizer.encoder.size, hashlib.sha256(repr(ids).encode()).hexdigest()


if __name__ == "__main__":
    for name in VOCABULARIES:
        print(name, *describe(find_folder(name)))
    small = small_tokenizer(find_folder(SMOL))
    for seed in range(NUM_GENERATED):
        with TemporaryDirectory() as scratch:
            write_random_folder(folder := Path(scratch, "m"), small, seed)
            print(seed, *describe(folder))

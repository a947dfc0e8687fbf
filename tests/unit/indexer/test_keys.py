"""docs/block-keys.md defines a stored format. Its program and its vectors must give the product's keys."""

import re
from array import array

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvindex.indexer.keys import Scheme, media_mark, root_key, step_keys
from tests.support.recorded import ROOT

PAGE = (ROOT / "docs" / "block-keys.md").read_text()
DOCUMENTED = {}
exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], DOCUMENTED)
VECTORS = re.findall(r"^\| `(keys\(.*\))` \| `(\w{16})` \|$", PAGE, re.MULTILINE)


def product_keys(tokens, model, step=16, lookahead=0, adapter=None, salt=None, media=()):
    scheme, tokens = Scheme(step, lookahead), array("I", tokens)
    marks = sorted(media_mark(start, identifier, adapter) for start, identifier in media)
    stop = max(0, len(tokens) - lookahead) // step * step
    return (
        list(step_keys(tokens, 0, stop, root_key(scheme, model, adapter, salt), scheme, marks))
        if stop
        else []
    )


@pytest.mark.parametrize("row", range(6))
def test_the_documented_vectors(core, row):
    call, last_key = VECTORS[row]
    for keys in (DOCUMENTED["keys"], product_keys):
        assert f"{eval(call, {'keys': keys})[-1]:016x}" == last_key


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    tokens=st.lists(st.integers(0, 2**32 - 1), min_size=20, max_size=70),
    model=st.text(),
    step=st.sampled_from([1, 2, 4, 8, 16]),
    lookahead=st.integers(0, 5),
    adapter=st.none() | st.text("xy", min_size=1),
    salt=st.none() | st.text(min_size=1),
    media=st.dictionaries(st.integers(0, 70), st.text("abé", min_size=1)).map(
        lambda found: list(found.items())
    ),
)
def test_the_documented_program(core, tokens, model, step, lookahead, adapter, salt, media):
    arguments = tokens, model, step, lookahead, adapter, salt, media
    assert product_keys(*arguments) == DOCUMENTED["keys"](*arguments)

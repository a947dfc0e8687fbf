"""The sandbox's short cuts give what Jinja's own sandbox gives, and refuse what it refuses."""

from itertools import product

import pytest
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvindex.tokenization.chat.sandbox import SANDBOX

VALUES = [
    *("'<t>'", "'<b>' | safe", "1", "none", "[1]", "absent", "range", "namespace(role='r', _x=1, first=[2])"),
    "{'role': '<r>', 'items': 'i', '__class__': 'c', 'first': 'f', 'it\\'s': 'q'}",
]
SOURCES = [
    "{{ '<' + a + '{}' + b + '\\'' }}",
    "{{ a + '<' + b }}",
    "{{ a + b + '<' }}",
    "{{ '<' + (a + '<' + b) + a }}",
    "{{ '<' + '>' + 1 }}",
    "{% macro f(x='<' + a + b) %}{{ x + '<' + a }}{% endmacro %}{{ f() }}{{ f(x=a + '<' + b) }}",
    "{% for x in '<' + a + b if x + '<' + a %}{{ x }}{% endfor %}",
    "{% autoescape true %}{{ '<' + a + b }}{% endautoescape %}",
    "{{ a.role }}{{ b['role'] }}{{ a['it\\'s'] }}",
    "{{ a.items is string }}{{ b['items'] is string }}",
    "{{ a.__class__ }}{{ b['__class__'] }}",
    "{{ a._x }}{{ b._Namespace__attrs }}",
    "{{ a.pop('role') }}",
    "{% set loop = a %}{{ loop.first }}",
    "{% for x in [a, b] %}{{ loop.first }}{{ loop.last }}{{ loop.index }}{{ loop.index0 }}{% endfor %}",
]


def outcome(environment, source):
    try:
        return environment.from_string(source).render()
    except (TemplateError, TypeError):
        return None


@pytest.mark.parametrize("source", SOURCES)
def test_any_values_render_as_in_jinjas_own_sandbox(source):
    plain = ImmutableSandboxedEnvironment()
    for a, b in [*product(VALUES[:2], VALUES), *product(VALUES[2:], VALUES[:1]), (VALUES[-1], VALUES[-1])]:
        whole = f"{{% set a = {a} %}}{{% set b = {b} %}}{source}"
        assert outcome(SANDBOX, whole) == outcome(plain, whole), whole

"""The Jinja environment that chat templates are written for."""

import json
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from kvindex.tokenization import work

_MOST_REPEATED = 2**24
_MOST_PARTS = 2**22
_MOST_CHARS = 2**29
_MOST_BITS = 2**16
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = {"first": "index0 == 0", "last": "last", "index": "index0 + 1", "index0": "index0"}


class _GenerationTag(Extension):
    """The tag `{% generation %}`, which marks the assistant's text for training. To us it is only a scope."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Generator(CodeGenerator):
    """A compiler that has each turn of a loop and each call of a macro take a step, where it can be stopped.

    `message.role`, `message['role']`, `loop.first` and sums of strings are most of a template's work. They
    are written in line, behind a test of the values' types. Whatever fails that test goes the usual way.
    """

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        for repeated in list(node.find_all((nodes.For, nodes.Macro, nodes.Block))):
            step = nodes.ExprStmt(nodes.EnvironmentAttribute("steps"), lineno=repeated.lineno)
            repeated.body.insert(0, step.set_environment(self.environment))  # type: ignore[attr-defined]
        super().visit_Template(node, frame)

    def visit_EnvironmentAttribute(self, node: nodes.EnvironmentAttribute, frame: Frame) -> None:
        """Write a step. No template's own text gives such a node."""
        self.write("next(environment.steps.are_due) and environment.steps.look()")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if not isinstance(node.node, nodes.Name) or node.attr in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
            return
        variable = frame.symbols.ref(node.node.name)
        if node.node.name == "loop" and node.attr in _LOOP_COUNTERS:
            self.write(f"({variable}.{_LOOP_COUNTERS[node.attr]} if type({variable}) is LoopContext else ")
        else:
            self.write(_lookup(variable, node.attr))
        super().visit_Getattr(node, frame)
        self.write(")")

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        match node.node, node.arg:
            case nodes.Name(name=name), nodes.Const(value=key) if type(key) is str:
                self.write(_lookup(frame.symbols.ref(name), key))
                super().visit_Getitem(node, frame)
                self.write(")")
            case _:
                super().visit_Getitem(node, frame)

    def visit_Add(self, node: nodes.Add, frame: Frame) -> None:  # type: ignore[override]
        """Write `'a' + b + c` as one join, which copies a message once. The first sum must be a text."""
        terms = [node.left, node.right]
        while isinstance(first := terms[0], nodes.Add):
            terms[:1] = first.left, first.right
        texts = [term.value if isinstance(term, nodes.Const) else None for term in terms]
        if len(terms) < 3 or str not in map(type, texts[:2]):
            super().visit_Add(node, frame)
            return
        names = [repr(text) if type(text) is str else self.temporary_identifier() for text in texts]
        self.write(f"(''.join(({', '.join(names)})) if True")
        for term, text, name in zip(terms, texts, names, strict=True):
            if type(text) is not str:
                self.write(f" & (type({name} := ")
                self.visit(term, frame)
                self.write(") is str)")
        self.write(f" else {' + '.join(names)})")


def _lookup(variable: str, key: str) -> str:
    return f"({variable}[{key!r}] if type({variable}) is dict and {key!r} in {variable} else "


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, in which a template can be stopped, with a short cut for the commonest attributes."""

    code_generator_class = _Generator
    intercepted_binops = frozenset(["*", "**"])
    steps = work.Steps()

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Multiply or raise to a power, unless the result is huge. Nothing could stop that half way."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            is_huge = bits > _MOST_BITS
        else:
            count, items = (left, right) if isinstance(left, int) else (right, left)
            is_repeat = isinstance(count, int) and isinstance(items, str | list | tuple)
            is_huge = is_repeat and count > 1 and count * len(items) > _MOST_REPEATED
        if is_huge:
            raise TemplateError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Read an attribute. A dictionary's keys and a namespace's plain values need no checks."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        is_public = type(obj) is Namespace and not attribute.startswith("_")
        if is_public and type(value := getattr(obj, attribute, None)) in (bool, int, str):
            return value
        return super().getattr(obj, attribute)


def take_output(parts: Iterator[str]) -> list[str]:
    """Run a template to its end, unless it prints far more than any request can hold."""
    taken = list(islice(parts, _MOST_PARTS))
    if len(taken) == _MOST_PARTS or sum(map(len, taken)) > _MOST_CHARS:
        raise TemplateError("it prints too much")
    return taken


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Write plain JSON. Jinja's own filter escapes HTML and sorts keys, which would change the tokens."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals["raise_exception"] = _raise_exception
SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

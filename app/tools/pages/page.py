"""Renders a report as one HTML page that needs no other file and runs no script."""

from importlib.resources import files

import jinja2


def render(template: str, **values: object) -> str:
    """Fill in a template, which is named by its path under `app/tools`. Every value is escaped."""
    loader = jinja2.FunctionLoader(lambda name: (files("kvindex.app.tools") / name).read_text("utf-8"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.get_template(template).render(values)

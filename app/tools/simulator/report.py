"""The report: one HTML page that needs no other file and runs no script."""

from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2

from kvindex.app.tools.simulator import plots, wording
from kvindex.app.tools.simulator.comparison import Comparison
from kvindex.app.tools.simulator.run import Served


def render_report(comparison: Comparison, runs: Mapping[str, Sequence[Served]]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(
        files("kvindex.app.tools.simulator").joinpath("report.html").read_text("utf-8")
    )
    return template.render(
        file=comparison.trace.file,
        headline=wording.headline(comparison),
        headings=wording.HEADINGS,
        rows=wording.table_rows(comparison),
        results=comparison.policies,
        bound=comparison.bound,
        plots=[
            plots.ttft_distribution(runs),
            plots.ttft_over_time(runs),
            plots.load_by_pod(comparison.policies),
        ],
        policy_notes=wording.policy_notes(comparison),
        assumption_notes=wording.assumption_notes(comparison),
    )

"""A run as one HTML page that has no script and fetches nothing."""

import jinja2
import yaml

from rljob.core.text import plain
from rljob.view import charts, facts, text
from rljob.view.run import Run

SAMPLES = 5
"""How many of the best are shown, and of the worst."""


def page(run: Run) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rljob.view", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "plain": plain,
        "number": text.number,
        "conversation": text.conversation,
        "thumbnails": text.thumbnails,
        "caption": facts.caption,
        "basis": facts.basis,
    }
    return environment.get_template("report.html").render(
        run=run,
        headline=facts.headline(run),
        facts=facts.facts(run),
        charts=charts.everything(run),
        samples=run.extremes(SAMPLES),
        spec=yaml.safe_dump(run.spec, sort_keys=False, allow_unicode=True),
    )

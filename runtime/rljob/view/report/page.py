"""Puts the page together: its text, its style, its script and its data."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from importlib import resources

import jinja2
import msgspec
import yaml
from markupsafe import Markup

from rljob.core.text import plain
from rljob.view import facts, text
from rljob.view.comparison import LAST_STEPS, differences, without_digests
from rljob.view.report.curves import arranged
from rljob.view.report.digest import RunDigest

SCRIPTS = ("dom", "colours", "series", "hover", "chart", "curves", "card", "samples", "main")
"""Each imports only from those before it, so that joined they make one module."""
IMPORT = re.compile(r'^import \{.*\} from "\./\w+\.js";\n', re.MULTILINE)
FILES = resources.files(__package__)


def page(digests: Sequence[RunDigest]) -> str:
    style = _asset("style.css")
    script = "".join(IMPORT.sub("", _asset(f"scripts/{name}.js")) for name in SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    topics = arranged([one.charts for one in digests], digests[0].topics)
    data = msgspec.json.encode({"runs": [one.for_script() for one in digests], "topics": topics})
    results = [(index, one) for index, own in enumerate(digests) for one in own.run.evaluations]
    return _template().render(
        digests=digests,
        last_steps=LAST_STEPS,
        differences=differences([one.run for one in digests]),
        without_digests=without_digests([one.run for one in digests]),
        widths={
            curve["width"] for one in digests for chart in one.charts for curve in chart.curves
        },
        results=sorted(results, key=lambda pair: (pair[1].name, -pair[1].step)),
        policy=Markup(policy),
        style=Markup(style),
        script=Markup(script),
        data=Markup(data.decode().replace("<", "\\u003c")),  # so that nothing can end its element
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_safe,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": text.number,
        "estimate": text.estimate,
        "percent": text.percent,
        "progress": facts.progress,
        "basis": facts.basis,
        "rewards": text.describe_rewards,
        "setting": _setting,
        "yaml": lambda spec: yaml.safe_dump(spec, sort_keys=False, allow_unicode=True),
    }
    return environment.get_template("page.html")


def _safe(value: object) -> object:
    """Spell out control characters in all that the template prints, before it is escaped."""
    return plain(value) if type(value) is str else value


def _setting(value: object) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _asset(name: str) -> str:
    return FILES.joinpath(name).read_text(encoding="utf-8")


def _hash(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"

from pathlib import Path

import pytest
from pydantic import Field

from rljob.api import live
from rljob.api.base import Section
from rljob.api.generators import crd
from rljob.api.generators.reference import fields
from rljob.api.schema import structural
from tests.api.samples import EDITS, SCHEMA, leaves

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", crd.files())
def test_generated_files_are_up_to_date(name):
    fresh = (ROOT / name).read_text(encoding="utf-8") == crd.files()[name]
    assert fresh, f"{name} is stale: run `make crds`"


def test_the_crd_fits_a_client_side_apply():
    assert (ROOT / "crds/rljob.dev_rljobs.yaml").stat().st_size < 200 * 1024


def test_every_field_has_a_description_and_bounds():
    parts = crd.schema()["properties"]
    for path, field, _ in [*fields(parts["spec"]), *fields(parts["status"])]:
        assert field.get("description"), path
    limits = {
        "string": {"maxLength", "enum"},
        "integer": {"maximum"},
        "number": {"maximum"},
        "array": {"maxItems"},
    }
    for path, field in leaves():
        assert field.get("type") not in limits or limits[field["type"]] & field.keys(), path


def test_the_live_table_names_real_fields_and_each_has_a_sample_edit():
    assert live.LIVE.keys() <= {path for path, _, _ in fields(SCHEMA)}
    assert live.LIVE.keys() == EDITS.keys()


def test_a_union_is_refused_since_kubernetes_has_none():
    class Either(Section):
        value: int | str = Field(default=1)

    with pytest.raises(TypeError, match="union"):
        structural(Either)


def test_a_fractional_bound_is_also_a_rule_or_refused_where_no_rule_could_mend_it():
    class Share(Section):
        value: float = Field(default=1, gt=0.5, le=1.5)

    class Below(Section):
        value: float = Field(default=0, lt=0.5)

    rules = structural(Share)["properties"]["value"]["x-kubernetes-validations"]
    assert [rule["rule"] for rule in rules] == ["self > 0.5", "self <= 1.5"]
    with pytest.raises(TypeError, match="0 is refused"):
        structural(Below)

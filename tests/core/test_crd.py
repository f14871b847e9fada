import pytest

from lab.paths import CHART, ROOT
from paceline_core.api import crd


@pytest.mark.parametrize(
    ("plural", "template"), [("trainingjobs", "crd"), ("teamquotas", "crd-teams")]
)
def test_the_files_are_what_the_models_generate(plural, template):
    for file in (ROOT / f"crds/{plural}.yaml", CHART / f"templates/{template}.yaml"):
        assert file.read_text() == crd.render(plural), "run `make generate`"


@pytest.mark.parametrize("plural", crd.DEFINITIONS)
def test_every_field_has_a_description(plural):
    def undescribed(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            if not field.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(field, f"{path}.{name}")

    schema = crd.DEFINITIONS[plural]()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(undescribed(schema, "")) == []

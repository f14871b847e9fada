import pytest

from lab.paths import CHART, ROOT
from paceline_core.api import crd


@pytest.mark.parametrize("file", [ROOT / "crds/trainingjobs.yaml", CHART / "templates/crd.yaml"])
def test_the_file_is_what_the_models_generate(file):
    assert file.read_text() == crd.render(), "run `make generate`"


def test_every_field_has_a_description():
    def undescribed(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            if not field.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(field, f"{path}.{name}")

    schema = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(undescribed(schema, "")) == []

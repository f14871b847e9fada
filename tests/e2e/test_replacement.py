import pytest

from lab.namespaces import Namespaces
from lab.paths import RUN


@pytest.mark.long
def test_a_lab_that_crashed_is_replaced(lab):
    if not isinstance(lab.backend, Namespaces):
        pytest.skip("kind cleans up after itself")
    before = lab.get("namespace", "default")["metadata"]["uid"]
    lab.backend.cgroup().child("hub").destroy()  # the nodes and their pods live on
    orphans = lab.backend.cgroup().processes()
    assert orphans and not lab.is_up() and RUN.exists()
    lab.up()
    assert lab.get("namespace", "default")["metadata"]["uid"] != before
    assert not orphans & lab.backend.cgroup().processes()

import itertools

import pytest

from tests.api.samples import merged
from tests.operator.cluster import Unavailable, control_plane, until
from tests.operator.jobs import Handle
from tests.operator.kubelet import Kubelet, Loop
from tests.operator.process import Proxy, QuickOperator

VALUES = {"restartDelaySeconds": 0, "operator": {"leaseSeconds": 120}}
NUMBERS = itertools.count()


def pytest_collection_modifyitems(items):
    for item in items:
        if "control" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.apiserver)


@pytest.fixture(scope="session")
def control(tmp_path_factory):
    try:
        with control_plane(tmp_path_factory.mktemp("control-plane")) as cluster:
            cluster.install(VALUES)
            cluster.add_node("large", gpus=1000)
            yield cluster
    except Unavailable as reason:
        pytest.skip(str(reason))


class Site:
    """A cluster with a kubelet and an operator. Tests that want the same values share them."""

    def __init__(self, cluster, folder, loop, kubelet):
        self.cluster, self.folder, self.kubelet = cluster, folder, kubelet
        self.proxy = Proxy(cluster, loop)
        self.values = VALUES
        self.operator = QuickOperator(cluster, folder / "operator", self.proxy.url)

    def use(self, **values):
        values = merged(VALUES, values)
        if values != self.values:
            self.operator.stop()
            self.cluster.install(values)
            self.values = values
            self.operator = QuickOperator(self.cluster, self.folder / "operator", self.proxy.url)
        if not self.operator.alive:
            self.operator.start().wait_until_working()


@pytest.fixture(scope="session")
def shared_site(control, tmp_path_factory):
    loop = Loop()
    with Kubelet(control, loop).running() as kubelet:
        site = Site(control, tmp_path_factory.mktemp("site"), loop, kubelet)
        yield site
        site.operator.stop()
        loop.run(site.proxy.close())


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.kubelet.reset()
    shared_site.proxy.frozen.clear()
    shared_site.proxy.reroute = lambda path: path
    shared_site.proxy.after_write = lambda: None
    if shared_site.operator.log.exists():
        assert "Reconciling " not in shared_site.operator.log.read_text(), "a pass raised"


@pytest.fixture
def namespace(control):
    """It enforces the restricted Pod Security profile."""
    name = f"test-{next(NUMBERS)}"
    control.add_namespace(name)
    until(lambda: control.get("ServiceAccount", name, "default"))
    yield name
    control.http.delete(f"/apis/rljob.dev/v1alpha1/namespaces/{name}/rljobs")


@pytest.fixture
def apply(site, namespace, request):
    """Applies a job. A module's VALUES are given to the chart."""
    site.use(**getattr(request.module, "VALUES", {}))
    return lambda name="job", **spec: Handle(site.cluster, site.kubelet, namespace, name, **spec)

"""Fixtures. `server` and `deployment` run a test on both back ends; `embedded` runs it on SQLite alone."""

import contextlib
import shutil
import uuid

import pytest
from playwright.sync_api import sync_playwright

pytest.register_assert_rewrite("support")

from support.azurite import run_azurite  # noqa: E402
from support.deployment import Deployment, torch_build  # noqa: E402
from support.pages import PLAIN_HOST  # noqa: E402
from support.proxy import Proxy  # noqa: E402
from support.relay import Relay  # noqa: E402
from support.services import run_postgres, run_s3  # noqa: E402

BACKENDS = ["embedded", "postgres-s3"]


def pytest_collection_modifyitems(items):
    """One worker starts with the tests that wait, while the others have work for every core."""
    items.sort(key=lambda item: item.get_closest_marker("waits") is None)


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as service:
        yield service


@pytest.fixture(scope="session")
def s3():
    with run_s3() as service:
        yield service


@pytest.fixture(scope="session")
def azurite():
    with run_azurite() as service:
        yield service


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    """A server on SQLite and a local folder, shared by all tests."""
    with contextlib.closing(Deployment(tmp_path_factory.mktemp("embedded"))) as shared:
        yield shared.serve()


@pytest.fixture(scope="session")
def postgres_s3(tmp_path_factory, postgres, s3):
    """A server on Postgres and S3, shared by all tests."""
    with contextlib.closing(Deployment(tmp_path_factory.mktemp("postgres-s3"), postgres, s3)) as shared:
        yield shared.serve()


@pytest.fixture(params=BACKENDS)
def server(request):
    """Each shared server in turn. Tests keep apart by using `model`."""
    return request.getfixturevalue(request.param.replace("-", "_"))


@pytest.fixture(params=BACKENDS)
def deployment(request, tmp_path_factory):
    """A private database and store on each back end in turn, with nothing running: call `serve`, `spawn` or `run`."""
    services = [] if request.param == "embedded" else [request.getfixturevalue(name) for name in ("postgres", "s3")]
    with contextlib.closing(Deployment(tmp_path_factory.mktemp("deployment"), *services)) as private:
        yield private


@pytest.fixture
def embedded_deployment(tmp_path_factory):
    """Like `deployment`, on SQLite and a local folder alone."""
    with contextlib.closing(Deployment(tmp_path_factory.mktemp("deployment"))) as private:
        yield private


@pytest.fixture
def cluster(tmp_path_factory, postgres, s3):
    """Like `deployment`, on Postgres and S3 alone."""
    with contextlib.closing(Deployment(tmp_path_factory.mktemp("deployment"), postgres, s3)) as private:
        yield private


@pytest.fixture
def store_proxy(cluster):
    """Whatever `cluster` starts reaches its store through this."""
    with contextlib.closing(Proxy(cluster.store.port)) as running:
        cluster.env["AWS_ENDPOINT"] = running.url
        yield running


@pytest.fixture
def relay(embedded):
    """Stands between a client and `embedded`, and makes the faults that a test lists."""
    with contextlib.closing(Relay(embedded.url)) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    """A tab that may load nothing from elsewhere, break no policy, and run nothing that fails or opens a dialog."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, complaints, requested = context.new_page(), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: "Security Policy" in message.text and complaints.append(message.text))
    yield page
    context.close()
    assert complaints == []
    assert [
        url for url in requested if not url.startswith(("http://127.0.0.1:", f"http://{PLAIN_HOST}:", "data:", "blob:"))
    ] == []


@pytest.fixture
def with_torch():
    """Whatever the test starts has the torch back end."""
    with torch_build():
        yield


@pytest.fixture
def model():
    """A model name that no other test uses."""
    return f"m-{uuid.uuid4().hex[:12]}"

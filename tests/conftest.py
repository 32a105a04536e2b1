import os
import shutil
import signal
import sys

import pytest

from benchmarks.audit.trial import audits
from conformance._cli import main
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.goldens.golden import load_golden
from conformance._io.targets import REFERENCE
from conformance._runtime.progress import Progress
from conformance._runtime.settings import make_settings
from conformance._training.pool import Pool, RunRequest
from support import CLONE, SMOKE, python_for

os.environ.setdefault("CONFORMANCE_CACHE_DIR", str(CLONE / ".tox" / "cache"))


def pytest_collection_modifyitems(config, items):
    if "slow" not in config.option.markexpr:
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def pool():
    with Pool(make_settings(threads=1), Progress(None)) as pool:
        yield pool


@pytest.fixture(scope="session")
def golden(pool):
    return load_golden(SHIPPED_GOLDENS / "smoke", SMOKE, pool.inputs_digest(SMOKE))


@pytest.fixture(scope="session")
def run64(pool):
    return pool.run(RunRequest(REFERENCE, SMOKE, "float64"))


@pytest.fixture(scope="session")
def run32(pool):
    return pool.run(RunRequest(REFERENCE, SMOKE, "float32", replay=(0, 2), graph=True))


@pytest.fixture(scope="session")
def audit():
    """Of PyTorch scripts."""
    python_for("torch")
    with audits() as function:
        yield function


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in this process, and gives the exit status and all that was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["conformance", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def golden_dir(tmp_path):
    """A copy of smoke's golden, without pins."""
    root = tmp_path / "my goldens"
    pins = shutil.ignore_patterns("*_*.json")
    shutil.copytree(SHIPPED_GOLDENS / "smoke", root / "smoke", ignore=pins)
    return root


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (path := next(filter(None, found), None)):
        pytest.skip("Install Chromium.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def view(browser):
    """Opens a report offline. It may load nothing else, and nothing may go wrong."""
    context, events = browser.new_context(offline=True), []

    def opened(path):
        page = context.new_page()
        page.on("request", lambda x: x.url == path.as_uri() or events.append(x.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda x: events.append(str(x)))
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield opened
    context.close()
    assert events == []

"""The widget in a browser, in JupyterLab and Notebook 7, which the test starts on localhost."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import reviewing
from reviewing import INJECTED_MARKUP, make_review_with_markup

pytest.importorskip("jupyterlab")
nbformat = pytest.importorskip("nbformat")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM_PATH is None, reason="needs chromium on PATH"),
]

# Only a failing test reaches this timeout.
TIMEOUT_SECONDS = 180
CELL_SOURCE = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from reviewing import make_review_with_markup
make_review_with_markup("review.jsonl")
"""
# Disable external requests, and any dialog that could cover the widget.
LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
SERVER_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--expose-app-in-browser",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
BROWSER_OPTIONS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(params=["lab/tree", "notebooks"])
def notebook_url(request, tmp_path):
    """Serve `tmp_path` with isolated Jupyter settings, and yield the notebook's URL."""
    env_prefixes = ("JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME", "JUPYTERLAB_WORKSPACES")
    env = {f"{name}_DIR": str(tmp_path / name) for name in (*env_prefixes, "JUPYTERLAB_SETTINGS")}
    env |= {"IPYTHONDIR": str(tmp_path / "ipython"), "JUPYTER_TOKEN": secrets.token_hex()}
    for plugin, settings in LAB_SETTINGS.items():
        settings_path = (
            tmp_path / "JUPYTERLAB_SETTINGS" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        )
        settings_path.parent.mkdir(parents=True, exist_ok=True)
        settings_path.write_text(json.dumps(settings))

    application = "jupyterlab" if request.param == "lab/tree" else "notebook"
    command = [sys.executable, "-m", application, *SERVER_OPTIONS]
    server = subprocess.Popen(command, cwd=tmp_path, env=os.environ | env)
    try:
        port = wait_for_port(server, tmp_path / "JUPYTER_RUNTIME")
        yield f"http://127.0.0.1:{port}/{request.param}/review.ipynb?token={env['JUPYTER_TOKEN']}"
    finally:
        server.terminate()
        server.wait(TIMEOUT_SECONDS)


def wait_for_port(server, runtime_directory):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        # The server writes jpserver-*-open.html after the JSON file with its port is complete.
        if any(runtime_directory.glob("jpserver-*-open.html")):
            return json.loads(next(runtime_directory.glob("jpserver-*.json")).read_text())["port"]
        time.sleep(0.1)
    pytest.fail("JupyterLab did not start.")


@pytest.fixture
def page():
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM_PATH, args=BROWSER_OPTIONS)
        page = browser.new_page(viewport={"width": 1200, "height": 1000})
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        yield page
        browser.close()


def write_notebook(output_directory, *sources):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, output_directory / "review.ipynb")


def run_all_cells(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        "?.connectionStatus === 'connected'"
    )
    page.evaluate(
        """async () => {
            await jupyterapp.restored;
            await jupyterapp.shell.currentWidget.sessionContext.ready;
            jupyterapp.commands.execute('notebook:run-all-cells');
        }"""
    )


def assert_counts(widget, confirmed_count, corrected_count, skipped_count):
    expected = f"{confirmed_count} confirmed, {corrected_count} corrected, {skipped_count} skipped"
    expect(widget).to_contain_text(expected)


def test_browser_review_by_keyboard_and_mouse(tmp_path, notebook_url, page):
    path = tmp_path / "review.jsonl"
    # The kernel must resume from the log that this process writes.
    reviewing.click_button(make_review_with_markup(path), "Skip")
    write_notebook(tmp_path, CELL_SOURCE)
    page.goto(notebook_url)
    run_all_cells(page)
    widget = page.locator(".skinfluence-review")
    expect(widget).to_contain_text(INJECTED_MARKUP)
    expect(widget.get_by_role("button", name="Keep")).to_contain_text("<u>")
    assert widget.locator("#injected, u, mjx-container").count() == 0

    def wait_for_decisions(count):
        expect(widget).not_to_have_class(re.compile("pending"))
        resumed = make_review_with_markup(path)
        assert len(resumed.reviewed) + len(resumed.skipped) == count
        return resumed.reviewed.tolist()

    # A click on the row, outside any field, must give the widget the keyboard.
    widget.locator(".question").click()
    page.keyboard.press("Enter")
    assert_counts(widget, 1, 0, 1)
    page.keyboard.press("ArrowRight")
    assert_counts(widget, 1, 0, 2)
    page.keyboard.press("ArrowLeft")
    assert_counts(widget, 1, 0, 1)
    page.keyboard.press("3")
    assert wait_for_decisions(3)[-1] == "class 02 <u>"
    # In Jupyter's command mode, these letters would add cells and change their type.
    for count, text, expected in [(4, "ass 04", "class 04 <u>"), (5, "mamba", "mamba")]:
        page.keyboard.type(text)
        if text == "mamba":
            # A new class must be selected first.
            page.keyboard.press("Enter")
            wait_for_decisions(count - 1)
            page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        assert wait_for_decisions(count)[-1] == expected
    assert page.locator(".jp-MarkdownCell").count() == 0
    assert page.locator(".jp-Cell").count() == 1

    page.keyboard.press("Shift+Enter")
    wait_for_decisions(5)
    for _ in range(4):
        page.keyboard.down("Enter")
        wait_for_decisions(6)
    page.keyboard.up("Enter")

    box = widget.locator(".choices button").first.bounding_box()
    for count, pause_ms in enumerate((50, 200, 400), start=7):
        # The browser stamps events with the given time, so load cannot stretch the pause.
        click_time = time.time()
        for offset_ms in (0, pause_ms):
            click_at(page, box["x"] + 10, box["y"] + 10, click_time + offset_ms / 1000)
            wait_for_decisions(count)
        page.wait_for_timeout(600)

    document = widget.locator(".row div[dir]")
    expect(document).to_have_css("color", re.compile(r"\(0, 0, 0"))
    page.emulate_media(color_scheme="dark")
    expect(document).to_have_css("color", re.compile(r"\(255, 255, 255"))


def click_at(page, x, y, timestamp):
    session = page.context.new_cdp_session(page)
    for event_type in ("mousePressed", "mouseReleased"):
        event = {"type": event_type, "x": x, "y": y, "button": "left", "clickCount": 1}
        session.send("Input.dispatchMouseEvent", event | {"timestamp": timestamp})


@pytest.mark.parametrize("notebook_url", ["lab/tree"], indirect=True)
def test_browser_keeps_unsaved_review_and_shows_state(tmp_path, notebook_url, page):
    source = CELL_SOURCE.replace(
        'make_review_with_markup("review.jsonl")', "review = make_review_with_markup(None); review"
    )
    write_notebook(tmp_path, source, "globals().setdefault('first_review', review)")
    page.goto(notebook_url)
    run_all_cells(page)
    widgets = page.locator(".skinfluence-review")
    expect(widgets).to_have_count(2)
    expect(widgets.first).to_contain_text("lost when the kernel stops")
    widgets.first.get_by_role("button", name="Keep").click()
    assert_counts(widgets.first, 1, 0, 0)

    # The second cell still shows the first widget, as another tab would.
    run_all_cells(page)
    expect(widgets.last).to_contain_text("This cell has run again")
    expect(widgets.last.get_by_role("button", name="Keep")).to_be_disabled()
    expect(widgets.first.get_by_role("button", name="Keep")).to_be_enabled()
    assert_counts(widgets.first, 1, 0, 0)

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    widgets.first.get_by_role("button", name="Keep").click()
    expect(widgets.first).to_contain_text("the kernel is busy or has stopped")

"""The browser tests of a process share one JupyterLab server and one kernel, and those of a file one browser."""

import pytest
from lab import browse, serve, with_this_launcher
from panel_actions import choose_in_menu, run_the_opening_cell
from playwright.sync_api import expect

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def lab_folder(tmp_path_factory):
    """The folder that is served, and the kernel's working directory."""
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="session")
def lab_server(lab_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    (startup := home / "profile_default/startup").mkdir(parents=True)
    (startup / "short.py").write_text("from workbench.measure import timing\ntiming.BUDGET_S = 3")
    with serve(lab_folder, environment=with_this_launcher(home) | {"IPYTHONDIR": str(home)}) as served:
        yield served


@pytest.fixture(scope="module")
def lab(lab_server):
    """The panel's notebook, in a browser."""
    with browse(*lab_server) as page:
        expect(page.locator(".wb-panel")).to_be_visible(timeout=180_000)  # with no key pressed; it imports torch
        yield page


@pytest.fixture
def page(lab):
    """A new panel, from running the opening cell again. Afterwards, stop whatever a test left running."""
    lab.locator(".jp-CodeCell .cm-content").first.click()
    choose_in_menu(lab, "Edit", "Clear Cell Output")  # or the new panel would take the last test's runs
    run_the_opening_cell(lab)
    lab.get_by_label("Device").select_option("cpu")
    yield lab
    lab.locator(".wb-tab button", has_text="Stop").evaluate_all("buttons => buttons.forEach(button => button.click())")
    expect(lab.locator(".wb-tab button:disabled", has_text="Run")).to_have_count(0)

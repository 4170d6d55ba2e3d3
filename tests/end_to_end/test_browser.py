"""The links that `infocensor ui` prints, in Chromium. Run by `make test-browser`, outside CI."""

import re
import shutil

import pytest
from harness import HOST, ROOT, background, free_port, run, small_project, wait_for_server

from infocensor.support.settings import read_yaml

pytestmark = pytest.mark.browser


def compose_settings(port):
    """Those that let a browser on another host in."""
    given = read_yaml(ROOT / "compose.yaml")["services"]["mlflow"]["environment"]
    return {
        name: value.replace("${PUBLIC_HOST:-localhost}", HOST).replace(":5000", f":{port}")
        for name, value in given.items()
        if "ALLOWED" in name
    }


@pytest.fixture(scope="module")
def links(tmp_path_factory):
    two = {"run.methods": ["standard", "infocensor"], "run.baselines": [], "attack.classical": []}
    root, port = small_project(tmp_path_factory.mktemp("ui") / "project", two), free_port()
    (root / "all.yaml").write_text("")
    run("infocensor", "sweep", "all.yaml", cwd=root)
    where = {"cwd": root, "log": root.parent / "log", "env": compose_settings(port)}
    with background("infocensor", "ui", "--port", port, **where) as ui:
        wait_for_server(f"http://127.0.0.1:{port}/health", ui)
        yield dict(re.findall(r"infocensor/(\S+): (http\S+)", where["log"].read_text()))


@pytest.mark.parametrize("host", ["127.0.0.1", HOST])
def test_the_links_lead_to_the_saved_view_and_to_table_1(host, links, page):
    page.goto(links["health_gender"].replace("127.0.0.1", host))
    column = page.get_by_role("columnheader", name="decensor_whole").first
    column.wait_for()
    page.reload()
    page.get_by_role("button", name=re.compile("Views|Methods side by side")).first.click()
    page.get_by_role("menu").get_by_text("Methods side by side").click()
    page.get_by_role("button", name="Override saved view").click()
    page.get_by_role("link", name="infocensor", exact=True).click()
    page.go_back()
    page.reload()
    column.wait_for()

    page.goto(links["reports"].replace("127.0.0.1", host))
    page.get_by_text("table1.md", exact=True).click()
    page.get_by_text("De-censoring").first.wait_for()
    assert re.search(r"infocensor\D+\d\d\.\d", page.locator("body").inner_text())


def test_a_colleague_follows_the_reports_links_with_mlflow_on_another_port(tmp_path, page):
    one = {"run.methods": ["infocensor"], "run.baselines": [], "attack.classical": []}
    one |= {"studies.figures": {"figure4": {}}}
    run("dvc", "repro", cwd=(ours := small_project(tmp_path / "ours", one)))
    run("dvc", "remote", "add", "--default", "shared", tmp_path / "remote", cwd=ours)
    run("dvc", "push", cwd=ours)
    mine = "reports", "artifacts", "data", ".infocensor", "mlflow.db", "mlartifacts", "cache", "tmp"
    theirs = shutil.copytree(ours, tmp_path / "theirs", ignore=shutil.ignore_patterns(*mine))
    run("dvc", "pull", cwd=theirs)
    for root in (ours, theirs):
        port = free_port()
        with background("infocensor", "ui", "--port", port, cwd=root, log=tmp_path / "log") as ui:
            wait_for_server(f"http://127.0.0.1:{port}/health", ui)
            for name, file in (
                ("“health_gender", "table1.md"),
                ("“figure4: health", "figure4.csv"),
            ):
                page.goto((root / "reports/index.html").as_uri())
                page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
                page.get_by_role("link", name=f"Open the run {name}").first.click()
                page.get_by_text(file, exact=True).wait_for()
                assert page.url.startswith(f"http://127.0.0.1:{port}/")
                assert name[1:] in page.locator("body").inner_text()

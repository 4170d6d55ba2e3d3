"""MLflow, Prefect and our own pages, in Chromium. Run by `make test-browser`, outside CI."""

import re
import shutil
import subprocess

import pandas as pd
import pytest
from cluster import Cluster
from harness import HOST, ROOT, background, free_port, run, small_project, wait_for, wait_for_server

from infocensor.support.settings import read_yaml, write_yaml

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
def root(tmp_path_factory):
    two = {"run.methods": ["standard", "infocensor"], "run.baselines": [], "attack.classical": []}
    root = small_project(tmp_path_factory.mktemp("ui") / "project", two)
    run("dvc", "repro", cwd=root)
    (root / "all.yaml").write_text("")
    run("infocensor", "sweep", "all.yaml", cwd=root)
    return root


@pytest.fixture(scope="module")
def links(root):
    port = free_port()
    where = {"cwd": root, "log": root.parent / "log", "env": compose_settings(port)}
    with background("infocensor", "ui", "--port", port, **where):
        wait_for(lambda: "infocensor/reports" in where["log"].read_text(), "the links")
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
    page.get_by_role("link", name="infocensor lambda=0.5", exact=True).click()
    page.go_back()
    page.reload()
    column.wait_for()

    page.goto(links["reports"].replace("127.0.0.1", host))
    page.get_by_text("table1.md", exact=True).click()
    page.get_by_text("De-censoring").first.wait_for()
    assert re.search(r"infocensor\D+\d\d\.\d", page.locator("body").inner_text())


def test_a_researcher_finds_the_least_leak_with_its_commit_and_its_model(root, links, page):
    table = pd.read_csv(root / "reports/sweeps/all/summary.csv")
    least = table.groupby("method")["attack"].max().idxmin()
    page.goto(links["health_gender"])
    first = page.get_by_role("link", name=re.compile("^(standard|infocensor lambda)")).first
    assert first.inner_text().startswith(least)
    first.click()
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, text=True)
    page.get_by_text(commit[:7]).first.wait_for()
    assert not page.get_by_text("Judges").count()
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="model", exact=True).first.click()
    page = opened.value
    page.get_by_role("button", name="Register model").wait_for()
    assert "/models/m-" in page.url


def test_the_report_prints_with_every_column(root, page):
    page.goto((root / "reports/index.html").as_uri())
    page.emulate_media(media="print")
    # The width of A4 inside the usual margins.
    page.set_viewport_size({"width": 718, "height": 1000})
    edges = page.evaluate(
        "[...document.querySelectorAll('.figures')].map(t => t.getBoundingClientRect().right)"
    )
    assert edges and max(edges) <= 718


def test_a_researcher_finds_eight_settings_and_their_logs_in_prefect(tmp_path, page):
    root = small_project(tmp_path / "project")
    write_yaml(root / "one.yaml", read_yaml(root / "sweep.yaml") | {"methods": ["standard"]})
    with Cluster(tmp_path) as cluster:
        cluster.settings["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(tmp_path / "ui")
        cluster.settings["PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT"] = "false"
        cluster.start_prefect(ui="--ui")
        cluster.run("infocensor", "sweep", "one.yaml", cwd=root)
        page.goto(cluster.api.removesuffix("api") + "runs")
        page.get_by_role("link", name="lambda", exact=True).first.click()
        page.get_by_text("Beginning flow run").wait_for()
        page.get_by_role("tablist").get_by_text("Task Runs").click()
        settings = page.get_by_role("link", name=re.compile("basic on gender"))
        page.get_by_placeholder(re.compile("Search")).last.fill("basic on")
        wait_for(lambda: settings.count() == 8, "eight settings", seconds=60)
        settings.first.click()
        page.get_by_text("highest attack accuracy").first.wait_for()
        page.get_by_text("In MLflow").first.wait_for()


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

"""`make docs-refresh`: runs the tutorials, and takes their output and screenshots anew."""

import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from docs.tools.examples import ROOT, refresh

IMAGES = ROOT / "docs" / "images"


def _take(page: Page, name: str, width: int, height: int) -> None:
    page.set_viewport_size({"width": width, "height": height})
    page.wait_for_timeout(1500)
    page.screenshot(path=IMAGES / f"{name}.png")


def _mlflow(page: Page, project: Path) -> None:
    """Serves the project's MLflow UI, and takes its comparison of methods."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "infocensor", "ui", "--port", str(port)]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True) as ui:
        try:
            assert ui.stdout is not None
            link = next(
                found[1] for line in ui.stdout if (found := re.search(r"health_age: (\S+)", line))
            )
            page.set_viewport_size({"width": 1500, "height": 640})
            page.goto(link)
            page.get_by_role("columnheader", name="attack").first.wait_for()
            _take(page, "mlflow", 1500, 640)
        finally:
            ui.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        folders = {name: Path(scratch, name) for name in ("audit", "protect", "pipeline")}
        for name, folder in folders.items():
            folder.mkdir()
            refresh(ROOT / "docs" / "tutorials" / f"{name}.md", folder)
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        project = folders["pipeline"] / "study"
        for name, file in (
            ("audit", folders["audit"] / "audit.html"),
            ("fit", folders["protect"] / "model" / "audit.html"),
            ("report", project / "reports" / "index.html"),
        ):
            page.goto(file.as_uri())
            _take(page, name, 1100, 760)
        _mlflow(page, project)


if __name__ == "__main__":
    main()

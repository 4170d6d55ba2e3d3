"""The Dockerfile, built and used. Run by `make test-image`, outside CI."""

import os
import re
import shlex
import shutil
import subprocess
from functools import cache

import pytest
from generated import moments
from harness import ROOT, free_port, small_project

from infocensor.support.settings import read_yaml, write_yaml
from tests.end_to_end.test_cluster import ONE_MODEL

pytestmark = pytest.mark.image
TAG = "infocensor:test"


@cache
def program():
    """Docker's command may be there with no daemon behind it."""
    named = os.environ.get("IMAGE_ENGINE")
    for name in [named] if named else ["docker", "podman", "buildah"]:
        if (
            shutil.which(name)
            and not subprocess.run([name, "info"], capture_output=True).returncode
        ):
            return name
    pytest.fail("Install Docker, Podman or buildah, or start its daemon.")


def engine(*arguments, **options):
    return subprocess.run(
        [program(), *map(str, arguments)], check=True, text=True, **options
    ).stdout


@pytest.fixture(scope="module")
def inside(tmp_path_factory):
    """Runs a shell script in the image, as its own user, with the folder `inside.given` to read."""
    engine("build", "--tag", TAG, *shlex.split(os.environ.get("IMAGE_BUILD", "")), ROOT)
    given = tmp_path_factory.mktemp("given")
    runs_images = program() != "buildah"
    container = TAG if runs_images else engine("from", TAG, stdout=subprocess.PIPE).strip()

    def run(script):
        subprocess.run(["chmod", "-R", "a+rX", given], check=True)
        options = ["--rm"] * runs_images + ["--volume", f"{given}:/given:ro"]
        command = ["tini", "-s", "-g", "--", "bash", "-euc", script]
        return engine("run", *options, container, *command, stdout=subprocess.PIPE, timeout=1500)

    run.given = given
    yield run
    if not runs_images:
        engine("rm", container)


def test_it_has_its_own_user_and_no_compiler(inside):
    found = inside("id -un; command -v cc gcc clang || echo none; du -smx / 2>/dev/null || true")
    print(f"\nThe image holds {found.split()[2]} MB.")
    assert found.split()[:2] == ["infocensor", "none"]
    assert "FAULT" not in inside("infocensor doctor")


def test_the_quick_pipeline_runs(inside):
    shutil.copy(small_project(inside.given / "small") / "health.csv", inside.given)
    table = inside("""infocensor init quick --profile quick && cd quick
        infocensor data add health /given/health.csv && dvc repro && test -s reports/index.html""")
    assert "| infocensor" in table


def test_a_worker_does_a_job_for_the_servers_as_compose_starts_them(inside):
    services, ports = read_yaml(ROOT / "compose.yaml")["services"], (free_port(), free_port())
    prefect, mlflow = (f"http://127.0.0.1:{port}" for port in ports)
    compute = {"pool": "infocensor", "tracking_uri": mlflow}
    write_yaml(
        small_project(inside.given / "pooled", ONE_MODEL | {"compute": compute}) / "one.yaml", {}
    )

    def start(name, port):
        """On loopback, and with the server's own SQLite in place of PostgreSQL."""
        service = services[name]
        given = {k: v for k, v in service["environment"].items() if "postgresql" not in v}
        line = " ".join([*(f'{k}="{v}"' for k, v in given.items()), *service["command"]])
        return f"{line} --port {port}".replace("0.0.0.0", "127.0.0.1").replace(":5000", f":{port}")

    secrets = " ".join(set(re.findall(r"{(\w+):\?}", (ROOT / "compose.yaml").read_text())))
    found = inside(f"""trap 'kill $(jobs -p); wait' EXIT
        for name in {secrets}; do export $name={os.urandom(16).hex()}; done
        status() {{ python -c "import httpx; print(httpx.get('$1').status_code)" 2>&-; }}
        {start("prefect", ports[0])} >&2 &
        {start("mlflow", ports[1])} >&2 &
        for url in {prefect}/api/health {mlflow}/health; do
            for try in $(seq 100); do status $url >&2 && break || sleep 2; done
        done
        echo answers $(for url in {prefect}/ {prefect}/api/admin/version {mlflow}/; do
            status $url; done)
        export PREFECT_API_URL={prefect}/api PREFECT_API_AUTH_STRING=admin:$PREFECT_PASSWORD
        export MLFLOW_TRACKING_USERNAME=admin
        {" ".join(services["pools"]["command"])}
        {" ".join(services["cpu-workers"]["command"])} --workers 1 >&2 &
        cp -r /given/pooled . && cd pooled
        infocensor sweep one.yaml 2>&1 && infocensor doctor""")
    assert "answers 200 401 401" in found
    assert "| infocensor" in found
    assert "Warning: MLflow" not in found


def test_texts_are_fitted_and_exported(inside):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").save(str(inside.given / "mini"))
    moments(600).to_csv(inside.given / "notes.csv", index=False)
    found = inside("""infocensor fit /given/notes.csv --target topic --sensitive gender \
            --text text --backbone /given/mini --strength 1 --out model
        infocensor export model --out release && python release/client.py""")
    assert "expected releases for all 4 rows" in found

"""Installs the last commit as a stranger would, and uses it. `make test-install` runs it.

It needs only Python and git, and works outside the checkout, with no compiler on its PATH.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TFDS = "source: {type: tfds, path: .}\nstages: [decode_image]"
NEEDS_AN_EXTRA = {
    "soundfile": "ppa demo speech-flac --folder speech",
    "h5py": "ppa demo signals --folder signals",
    "tokenizers": "ppa demo text --folder text",
    "s3fs": "ppa verify s3://bucket/store",
    "ray": "ppa build demo/generated-images.yaml --out rayed --split resize --ray local",
    "tensorflow-datasets": "ppa check tfds.yaml",
    "pandas": "python -c 'import ppa; ppa.runs().to_pandas()'",
}
NOWHERE = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Stranger:
    def __init__(self, home):
        self.home = home
        venv.create(home / "env", with_pip=True, symlinks=True)
        (home / "env/bin/git").symlink_to(shutil.which("git"))
        kept = {
            key: it
            for key, it in os.environ.items()
            if not key.startswith(("PYTHON", "PPA_", "AWS_"))
        }
        self.environment = kept | NOWHERE | {"PATH": str(home / "env/bin")}

    def run(self, line, status=0):
        print(f"$ {line}", flush=True)
        done = subprocess.run(
            shlex.split(line), cwd=self.home, env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    def install(self, what):
        self.run(f"pip install --only-binary :all: {shlex.quote(what)}")

    def try_the_demo(self, folder):
        found = json.loads(self.run(f"ppa demo --budget 10s --folder {folder} --json"))
        assert found["best"]["samples_per_s"] > 0
        assert "Plotly" in (self.home / folder / "report.html").read_text()

    def try_the_readme(self):
        """The README's example, on the demo's photos."""
        example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
        (self.home / "example.py").write_text(f"{example}print(list(next(iter(loader))[0].shape))")
        assert self.run("python example.py").splitlines()[-1] == "[32, 3, 224, 224]"


def main(home):
    it = Stranger(home)
    it.run(f"git clone {shlex.quote(str(ROOT))} clone")
    it.run("pip wheel --no-deps --wheel-dir wheels ./clone")
    it.install(str(*home.glob("wheels/*.whl")))
    it.try_the_demo("demo")
    (home / "photos").symlink_to("demo/generated-photos")
    it.try_the_readme()
    it.run("ppa build demo/generated-images.yaml --out built")
    it.run("ppa calibrate --budget 2s")
    assert json.loads(it.run("ppa forecast lenet --json"))["resources"]["compute"]["burst_ms"] > 0
    loop = 'import ppa; [0 for _ in ppa.Loader(ppa.load("demo/generated-images.yaml"), "built")]'
    assert "data" in it.run(f"ppa watch -- python -c '{loop}; raise SystemExit(3)'", status=3)

    (home / "tfds.yaml").write_text(TFDS)
    (home / "dataset_info.json").write_text("{}")
    lines = {}
    for package, command in NEEDS_AN_EXTRA.items():
        said = it.run(command, status=2 if command.startswith("ppa") else 1)
        lines[package] = said.splitlines()[-1].partition("Install it with: ")[2]
        assert package in lines[package], said
    it.run(lines["h5py"])
    it.run(f"{NEEDS_AN_EXTRA['h5py']} --budget 2s")

    it.run("pip uninstall --yes ppa")
    it.install(f"git+{(home / 'clone').as_uri()}")
    it.try_the_demo("again")
    it.try_the_readme()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="ppa-") as folder:
        main(Path(folder))

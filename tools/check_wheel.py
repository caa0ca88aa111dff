"""Build the wheel from the sdist, install it outside the checkout, and run the main commands without a network.

Run it in an environment with the `dev` extra: python tools/check_wheel.py
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEEL_PATHS = {"mlcli": "mlcli", "configs": "mlcli/_shipped/configs", "datasets/mnist": "mlcli/_shipped/datasets/mnist"}

# Installed as sitecustomize.py. It exits, because mlcli would catch an exception and try the next mirror.
NETWORK_BLOCKER = """\
import os, sys

def exit_on_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("Network access attempted:", arguments, file=sys.stderr)
        os._exit(1)

sys.addaudithook(exit_on_network_access)
"""


def check_contents(wheel: Path) -> None:
    expected = {
        f"{wheel_path}/{file.relative_to(ROOT / directory).as_posix()}"
        for directory, wheel_path in WHEEL_PATHS.items()
        for file in (ROOT / directory).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        actual = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert actual == expected, f"The wheel lacks {expected - actual}, and should not have {actual - expected}"


def check_commands(executable: Path, work_directory: Path) -> None:
    (work_directory / "sitecustomize.py").write_text(NETWORK_BLOCKER, encoding="utf-8")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MLCLI_", "PYTHON"))}
    overrides = {
        "PYTHONPATH": str(work_directory),
        "MLCLI_CACHE": str(work_directory / "cache"),
        "MLCLI_DATA": str(work_directory / "data"),
    }

    def run_mlcli(*arguments: str) -> dict:
        command = [executable, *arguments, "--json"]
        process = subprocess.run(
            command, cwd=work_directory, env=inherited | overrides, stdout=subprocess.PIPE, check=True
        )
        return json.loads(process.stdout)

    accuracy = run_mlcli("train", "mnist", "train.epochs=1")["test"]["accuracy"]
    assert accuracy > 0.9
    assert run_mlcli("eval", "runs/mnist")["accuracy"] == accuracy
    assert run_mlcli("poem", "--start", "春")["poems"][0]["lines"][0].startswith("春")
    assert run_mlcli("bench", "matmul")
    assert any(work_directory.glob("cache/kernels/*/*")), "No kernel was compiled, so mlcli fell back to NumPy"


def get_modification_times(directory: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        subprocess.run([sys.executable, "-m", "build", "--outdir", work_directory / "dist", ROOT], check=True)
        (wheel,) = work_directory.glob("dist/*.whl")
        check_contents(wheel)

        installation = work_directory / "venv"
        venv.create(installation, with_pip=True)
        scripts = Path(sysconfig.get_path("scripts", "venv", {"base": installation}))
        subprocess.run([scripts / "pip", "install", "--quiet", wheel], check=True)
        initial_times = get_modification_times(installation)
        check_commands(scripts / "mlcli", work_directory)
        final_times = get_modification_times(installation)
        assert final_times == initial_times, "mlcli wrote into its installation, which may be read-only"
    print(f"{wheel.name} works.")


if __name__ == "__main__":
    main()

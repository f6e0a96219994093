"""Make an sdist and, from it, a wheel; then install the wheel in a clean environment and train there.

The wheel borrows the checkout's compiled modules, which must be up to date, so nothing is compiled twice.
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
LARGEST_WHEEL = 10_000_000


def run(*command: str | Path, cwd: Path) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_wheel(folder: Path) -> Path:
    shutil.rmtree(DIST, ignore_errors=True)
    run(sys.executable, "setup.py", "--quiet", "sdist", cwd=ROOT)
    (sdist,) = DIST.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        compiled = [name for name in archive.getnames() if name.endswith((".c", ".so"))]
        if built := [name for name in compiled if Path(name).parent.name != "benchmarks"]:
            sys.exit(f"the sdist has generated files: {built}")
    shutil.unpack_archive(sdist, folder)
    source = folder / sdist.name.removesuffix(".tar.gz")
    shutil.copytree(ROOT / "build", source / "build", ignore=shutil.ignore_patterns("*.py", "temp.*", "sanitized"))
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", DIST, source, cwd=folder)
    (wheel,) = DIST.glob("*.whl")
    return wheel


def check_contents(wheel: Path) -> None:
    """The wheel has exactly the package's files, with its types and the sources that an sdist builds from."""
    files = [path for path in (ROOT / "microtorch").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    expected = {path.relative_to(ROOT).as_posix() for path in files}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if not name.partition("/")[0].endswith(".dist-info")}
    if found != expected:
        sys.exit(f"the wheel lacks {sorted(expected - found)}, and should not have {sorted(found - expected)}")
    if wheel.stat().st_size > LARGEST_WHEEL:
        sys.exit(f"the wheel has {wheel.stat().st_size} bytes, and the limit is {LARGEST_WHEEL}")


def train(wheel: Path, folder: Path) -> str:
    run(sys.executable, "-m", "venv", "clean", cwd=folder)
    python = folder / "clean" / "bin" / "python"
    run(python, "-E", "-m", "pip", "install", "--no-compile", f"{wheel}[examples]", cwd=folder)
    report = run(python, "-E", ROOT / "examples" / "train_mlp.py", cwd=folder).splitlines()[0]
    if float(re.findall(r"accuracy ([\d.]+)", report)[0]) < 0.95:
        sys.exit(f"the installed wheel trains badly: {report}")
    return report


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check_contents(wheel := build_wheel(Path(folder)))
        print(f"{wheel.name}, {wheel.stat().st_size / 1e6:.1f} MB: {train(wheel, Path(folder))}")

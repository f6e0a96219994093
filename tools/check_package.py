"""Make an sdist and, from it, a manylinux wheel; then use that wheel in a clean environment that has no compiler.

The wheel borrows the checkout's compiled modules, which must be up to date, so nothing is compiled twice.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
LARGEST_WHEEL = 6_000_000


def run(*command: str | Path, cwd: Path, env: dict[str, str] | None = None) -> str:
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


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
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source, cwd=folder)
    with_patchelf = {**os.environ, "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    run("auditwheel", "repair", "--strip", "-w", DIST, *folder.glob("*.whl"), cwd=folder, env=with_patchelf)
    (wheel,) = DIST.glob("*manylinux*.whl")
    return wheel


def check_contents(wheel: Path) -> None:
    """The wheel has exactly the package's files, with its types and the sources that an sdist builds from."""
    files = [path for path in (ROOT / "microtorch").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    expected = {path.relative_to(ROOT).as_posix() for path in files}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if not name.endswith("/")}
    found = {name for name in found if not name.partition("/")[0].endswith((".dist-info", ".libs"))}
    if found != expected:
        sys.exit(f"the wheel lacks {sorted(expected - found)}, and should not have {sorted(found - expected)}")
    if wheel.stat().st_size > LARGEST_WHEEL:
        sys.exit(f"the wheel has {wheel.stat().st_size} bytes, and the limit is {LARGEST_WHEEL}")


def use(wheel: Path, folder: Path) -> None:
    run(sys.executable, "-m", "venv", "clean", cwd=folder)
    python = folder / "clean" / "bin" / "python"
    run(python, "-E", "-m", "pip", "install", "--no-compile", wheel, "scikit-learn", cwd=folder)
    bare = {"PATH": str(python.parent), "LOKY_MAX_CPU_COUNT": "1"}  # or joblib would run a program to count the cores
    script = ROOT / "tools" / "try_installed.py"
    print(run(python, script, "own", cwd=folder, env=bare), end="")
    print(run(python, "-m", "microtorch", script, "unedited", cwd=folder, env=bare), end="")
    others = ["sklearn", "torch"] if find_spec("torch") else ["sklearn"]
    for order in (["microtorch", *others], [*others, "microtorch"]):  # PyTorch is borrowed from this environment
        print(run(python, script, "together", sysconfig.get_path("purelib"), *order, cwd=folder, env=bare), end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check_contents(wheel := build_wheel(Path(folder)))
        print(f"{wheel.name}, {wheel.stat().st_size / 1e6:.1f} MB")
        use(wheel, Path(folder))

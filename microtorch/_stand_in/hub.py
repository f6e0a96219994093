"""`torch.hub`: fetching weights and models into the cache that PyTorch uses."""

import hashlib
import os
import re
import runpy
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlparse

from microtorch._stand_in import loading
from microtorch.serialization.files import MALFORMED, replacing

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")  # a file's name may end in the start of its SHA-256
ARCHIVES, TRUSTED_OWNERS = "https://github.com/{}/{}/zipball/{}", ("pytorch", "facebookresearch")
_folder: str | None = None


def __getattr__(name: str) -> Any:
    """Libraries borrow the progress bar from here."""
    if name == "tqdm" and find_spec("tqdm"):
        return import_module("tqdm").tqdm
    raise AttributeError(name)


def _get_torch_home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return os.path.expanduser(os.environ.get("TORCH_HOME", os.path.join(cache, "torch")))


def get_dir() -> str:
    return _folder or os.path.join(_get_torch_home(), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    global _folder
    _folder = os.path.expanduser(d)


def download_url_to_file(url: str, dst: Any, hash_prefix: str | None = None, progress: bool = True) -> None:
    """The file appears only once it is whole, and its SHA-256 has been checked against `hash_prefix`."""
    from urllib.request import urlopen  # slow to import

    digest, done = hashlib.sha256(), 0
    with urlopen(url) as response, replacing(Path(dst).expanduser()) as file:
        size = int(response.headers.get("Content-Length", 0))
        while piece := response.read(1 << 20):
            digest.update(piece)
            done += file.write(piece)
            if progress and size and sys.stderr.isatty():
                print(f"\r{done / size:.0%}", end="\n" * (done == size), file=sys.stderr)
        if done < size:
            raise RuntimeError(f"download_url_to_file: {url} ended after {done} of its {size} bytes")
        if not (found := digest.hexdigest()).startswith(hash_prefix or ""):
            raise RuntimeError(f"download_url_to_file: the SHA-256 of {url} is {found}, not {hash_prefix}...")


def load_state_dict_from_url(
    url: str,
    model_dir: Any = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool | None = None,
) -> Any:
    """`torch.load` a file from the cache, to which it is first downloaded if need be."""
    path = Path(model_dir or Path(get_dir(), "checkpoints"), file_name or os.path.basename(urlparse(url).path))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Fetching {url} into {path.parent}", file=sys.stderr)
        found = HASH_REGEX.search(path.name) if check_hash else None
        download_url_to_file(url, path, found[1] if found else None, progress)
    return loading.load(path, map_location, weights_only=weights_only)


def _fetch(url: str, folder: Path) -> None:
    """Unpack a repository's archive. What was in the folder stays until the new copy is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        download_url_to_file(url, Path(scratch, "archive"), progress=False)
        try:
            with zipfile.ZipFile(Path(scratch, "archive")) as archive:
                archive.extractall(Path(scratch, "new"))
            (configuration,) = Path(scratch, "new").glob("*/hubconf.py")
        except (*MALFORMED, zipfile.BadZipFile, zlib.error, OSError) as error:
            raise RuntimeError(f"hub: cannot unpack a folder with a hubconf.py from {url}: {error!r}") from None
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        configuration.parent.rename(folder)


def _repository(repository: str, trust_repo: Any, force_reload: bool, skip_validation: bool) -> Path:
    """The cache's copy of "owner/name[:branch]". Its code will be run, so a stranger's is fetched only on trust."""
    parts = re.fullmatch(r"([\w.-]+)/([\w.-]+)(?::([\w./+-]+))?", repository)
    if not parts or ".." in repository:
        raise ValueError(f"hub: expected 'owner/name[:branch]', or a folder with source='local', got {repository!r}")
    owner, name, given = parts.groups()
    branches = [given] if given else ["main", "master"]
    folders = {branch: Path(get_dir(), f"{owner}_{name}_{branch.replace('/', '_')}") for branch in branches}
    if not force_reload and (kept := [folder for folder in folders.values() if folder.exists()]):
        return kept[0]
    # GitHub also serves the commits of anyone's fork under the owner's name.
    may_be_a_fork = not skip_validation and re.fullmatch(r"[0-9a-fA-F]{4,}|(refs/)?pull/.*", given or "")
    if trust_repo is not True and (owner not in TRUSTED_OWNERS or may_be_a_fork):
        raise RuntimeError(
            f"hub: this would download and run the code of {repository}; pass trust_repo=True to allow it"
        )
    for branch, folder in folders.items():
        try:
            _fetch(ARCHIVES.format(owner, name, branch), folder)
            break
        except HTTPError:
            if branch == branches[-1]:
                raise
    return folder


@contextmanager
def _entry_points(folder: Any) -> Iterator[dict[str, Any]]:
    sys.path.insert(0, folder := os.fspath(folder))
    try:
        names = runpy.run_path(os.path.join(folder, "hubconf.py"), run_name="hubconf")
        if absent := [name for name in names.get("dependencies", ()) if not find_spec(name)]:
            raise RuntimeError(f"hub: {folder} needs packages that are not installed: {', '.join(absent)}")
        yield {name: value for name, value in names.items() if callable(value) and not name.startswith("_")}
    finally:
        sys.path.remove(folder)


def load(
    repo_or_dir: Any,
    model: str,
    *args: Any,
    source: str = "github",
    trust_repo: Any = None,
    force_reload: bool = False,
    verbose: bool = True,
    skip_validation: bool = False,
    **kwargs: Any,
) -> Any:
    """Call a function of the `hubconf.py` in a repository or in a folder."""
    if source.lower() not in ("github", "local"):
        raise ValueError(f"hub.load: source must be 'github' or 'local', not {source!r}")
    is_local = source.lower() == "local"
    folder = repo_or_dir if is_local else _repository(repo_or_dir, trust_repo, force_reload, skip_validation)
    with _entry_points(folder) as functions:
        if model not in functions:
            raise RuntimeError(f"hub.load: hubconf.py has no function {model!r}, only {sorted(functions)}")
        return functions[model](*args, **kwargs)


def _list(github: str, force_reload: bool = False, skip_validation: bool = False, trust_repo: Any = None) -> list[str]:
    with _entry_points(_repository(github, trust_repo, force_reload, skip_validation)) as functions:
        return sorted(functions)

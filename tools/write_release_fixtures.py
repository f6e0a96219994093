"""Have a release write down what later ones must still open: `write_release_fixtures.py [ARCHIVE]`.

Run it once the version is set and the public names are pinned. The archive is tests/fixtures/release-VERSION.tar.xz by
default, and is never overwritten. For each case in tests/kept_objects.py it holds a pickle, a checkpoint where `save`
can write one, and the numbers that the object gave next. It also holds a pickled reference to every public function
and class.
"""

import io
import json
import pickle
import pkgutil
import sys
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import microtorch

TESTS = Path(__file__).parent.parent / "tests"


def objects() -> Iterator[tuple[str, bytes]]:
    sys.path.append(str(TESTS))
    kept = import_module("kept_objects")
    microtorch.distributed.init_process_group()
    for name, case in kept.CASES.items():
        microtorch.manual_seed(0)
        kept.outcome(name, value := case.make())  # so that it has taken steps, gathered statistics or packed weights
        yield f"{name}.pickle", pickle.dumps(value, 4)
        if case.saved_as:
            saved = value if case.saved_as == "value" else [part.state_dict() for part in kept.parts_of(value)]
            microtorch.save(saved, file := io.BytesIO())
            yield f"{name}.safetensors", file.getvalue()
        yield f"{name}.json", json.dumps(kept.outcome(name, value)).encode()


def references() -> bytes:
    found = {}
    for line in (TESTS / "fixtures" / "public_names.txt").read_text().splitlines():
        value = pkgutil.resolve_name(name := line.partition("(")[0])
        with suppress(pickle.PicklingError, AttributeError, TypeError):  # what the release cannot pickle, nobody has
            if callable(value) and hasattr(value, "__name__"):
                found[name] = pickle.dumps(value, 0).decode()
    return json.dumps(found).encode()


if __name__ == "__main__":
    members = [*objects(), ("references.json", references())]
    path = sys.argv[1] if sys.argv[1:] else TESTS / "fixtures" / f"release-{microtorch.__version__}.tar.xz"
    with tarfile.open(path, "x:xz") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))

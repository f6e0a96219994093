"""Have a release write down what later ones must still open: `write_release_fixtures.py PUBLIC_NAMES ARCHIVE`.

Run it with that release's build on the path, and give it that release's public_names.txt. For each case in
tests/kept_objects.py the archive holds a pickle, a checkpoint where `save` can write one, and the numbers that the
object gave next. It also holds a pickled reference to every public function and class.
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


def objects() -> Iterator[tuple[str, bytes]]:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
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


def references(pinned: Path) -> Iterator[tuple[str, bytes]]:
    found, classes = {}, []
    for line in pinned.read_text().splitlines():
        value = pkgutil.resolve_name(name := line.partition("(")[0])
        classes += [name] * isinstance(value, type)
        with suppress(pickle.PicklingError, AttributeError, TypeError):  # what the release cannot pickle, nobody has
            if callable(value):
                found[name] = pickle.dumps(value, 0).decode()
    yield "references.json", json.dumps(found).encode()
    yield "classes.json", json.dumps(classes).encode()


if __name__ == "__main__":
    members = [*objects(), *references(Path(sys.argv[1]))]
    with tarfile.open(sys.argv[2], "x:xz") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))

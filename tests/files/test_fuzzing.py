"""Input that is almost right gives a result or a clear error. FUZZ_ROUNDS makes the search longer.

Changing bytes at random seldom gets past a file's syntax, so these change its fields and its opcodes.
"""

import io
import json
import math
import os
import pickle
import pickletools
import random
import zipfile

import numpy as np
import pytest

import microtorch as mt
from files.test_checkpoints import FIXTURE, LAYOUTS, loaded, safetensors_file, saved, sparse, zipped

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
NUMBERS = [-1, 0, 1, 2, 3, 4, 8, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, 2**63, 2**64, 0.5, math.nan]
OTHERS = [None, True, "", "cpu", "cuda", "meta", "BOOL", "I32", "U64", "strided", *LAYOUTS, [], {}, [0], [1] * 65]


def search(attempt):
    """Both outcomes must turn up, or the search has tested little."""
    outcomes = set()
    for seed in range(ROUNDS):
        try:
            outcomes.add(attempt(random.Random(seed)))
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise
    assert outcomes == {False, True}


def use(value):
    """A tensor that loads is sound: it agrees with NumPy, and saves again."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            use(item)
    elif isinstance(value, mt.Tensor) and math.prod(max(n, 1) for n in value.shape) < 10_000:
        x = value.detach()
        dense = x.to_dense().numpy()
        assert loaded(saved(x)).to_dense().numpy().tobytes() == dense.tobytes()
        if x.ndim == 2 and x.dtype is mt.float32 and (abs(dense) < 1e30).all():
            expected = dense.sum(1, keepdims=True, dtype=float)
            np.testing.assert_allclose(x @ mt.ones(x.shape[1], 1), expected, atol=1e-3 * abs(dense).max(initial=1))


def loads(data):
    try:
        value = loaded(data)
    except (RuntimeError, pickle.UnpicklingError) as error:
        assert str(error).startswith("load: cannot read")
        return False
    use(value)
    return True


def scratched(source, data):
    changed = bytearray(data)
    if data and source.random() < 0.3:
        changed[source.randrange(len(data))] = source.choice([0, 1, 2, 3, 4, 127, 128, 255])
    return bytes(changed)


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def test_safetensors_files():
    files = [FIXTURE.read_bytes(), *(saved(sparse(mt, name)) for name in LAYOUTS)]
    files.append(saved([whole := mt.arange(12.0).view(3, 4), whole.t()[1:], whole[0, :1].expand(2, 2)]))

    def attempt(source):
        data = source.choice(files)
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        metadata = header.pop("__metadata__")
        trees = [header, json.loads(metadata["microtorch.contents"])]
        for _ in range(source.randrange(3)):
            found = [place for tree in trees for place in places(tree)]
            (parent, key), (other, other_key) = source.choice(found), source.choice(found)
            choices = source.choice([NUMBERS, NUMBERS, OTHERS, [other[other_key]], []])
            if choices:
                parent[key] = json.loads(json.dumps(source.choice(choices)))
            else:
                del parent[key]
        if source.random() < 0.9:  # the rest are as another tool's
            header["__metadata__"] = {**metadata, "microtorch.contents": json.dumps(trees[1])}
        return loads(safetensors_file(header, scratched(source, data[end:])))

    search(attempt)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_pytorch_files(torch):
    def parts_of(value):
        with zipfile.ZipFile(io.BytesIO(saved(value, torch))) as archive:
            members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        pickled = members.pop("data.pkl")
        starts = [start for _, _, start in pickletools.genops(pickled)]
        opcodes = [pickled[start:end] for start, end in zip(starts, [*starts[1:], None])]
        return opcodes, {name: data for name, data in members.items() if name.startswith("data/")}

    values = [sparse(torch, name) for name in LAYOUTS] + [torch.ones(3, 4).t()[1:], torch.nn.Linear(2, 2).state_dict()]
    values.append([torch.ones(2).to(torch.float8_e5m2), torch.Size([2]), torch.device("cuda:0"), {1}, 1j, b"\xff"])
    files = list(map(parts_of, values))
    numbers, others = ([pickletools.optimize(pickle.dumps(x, 2))[2:-1] for x in xs] for xs in (NUMBERS, OTHERS))

    def attempt(source):
        opcodes, members = source.choice(files)
        opcodes = list(opcodes)
        for _ in range(source.randrange(3)):
            at = source.randrange(len(opcodes))
            alike = [opcode for opcode in source.choice(files)[0] if opcode[:1] == opcodes[at][:1]]
            opcodes[at] = source.choice(source.choice([numbers, others, opcodes, alike or numbers, [b""]]))
        return loads(zipped(b"".join(opcodes), **{name: scratched(source, data) for name, data in members.items()}))

    search(attempt)


def test_einsum_accepts_what_pytorch_accepts(torch):
    def attempt(source):
        sizes = {label: source.choice([0, 1, 2, 2, 3, 3]) for label in [*"ijkA", "..."]}
        terms = [source.choices(list(sizes), k=source.randrange(4)) for _ in range(source.randint(1, 4))]
        shapes = [[sizes[label] if source.random() < 0.9 else 1 for label in term] for term in terms]
        spec = ",".join(map("".join, terms))
        if source.random() < 0.6:
            spec += "->" + "".join(source.sample(list(sizes), source.randrange(3)))
        for _ in range(source.choice([0, 0, 1, 2])):
            at, piece = source.randint(0, len(spec)), source.choice([*"ijZ .,->_1\t\0é①", "", "...", "->"])
            spec = spec[:at] + piece + spec[at + source.randrange(2) :]
        arrays = [np.random.default_rng(i).integers(-3, 4, shape) * np.ones(()) for i, shape in enumerate(shapes)]
        operands = list(map(mt.tensor, arrays))
        try:
            with torch.backends.opt_einsum.flags(enabled=False):  # which has a parser of its own
                expected = torch.einsum(spec, *map(torch.tensor, arrays))
        except RuntimeError:
            with pytest.raises(RuntimeError, match="^einsum: in"):
                mt.einsum(spec, *operands)
            return False
        found = mt.einsum(spec, *operands)
        assert (found.shape, found.tolist()) == (expected.shape, expected.tolist()), (spec, shapes)
        return True

    search(attempt)

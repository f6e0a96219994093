"""Input that is almost right gives a sound result or a clear error.

Changing bytes at random seldom gets past a file's syntax, so these also change its fields and its opcodes.
"""

import io
import json
import math
import pickle
import pickletools
import zipfile

import numpy as np
import pytest
from fuzzing import NUMBERS, damaged, scratched, search

import microtorch as mt
from files.test_checkpoints import FIXTURE, LAYOUTS, loaded, of_every_kind, safetensors_file, saved, sparse, zipped
from files.test_foreign_checkpoints import ARRAYS, FROM_PYTHON_2, SCALARS, SETTINGS, WRITERS, older, small

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support", "ignore:load", "ignore:invalid escape")

OTHERS = [None, True, "", "cpu", "cuda", "meta", "BOOL", "I32", "U64", "strided", *LAYOUTS, [], {}, [0], [1] * 65]
PICKLED = [[pickletools.optimize(pickle.dumps(x, 2))[2:-1] for x in values] for values in (NUMBERS, OTHERS)]


def use(value):
    """A tensor that loads is sound: it agrees with NumPy, and saves again."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            use(item)
    elif isinstance(value, mt.Tensor) and not value.is_meta and math.prod(max(n, 1) for n in value.shape) < 10_000:
        x = value.detach()
        dense = x.to_dense().numpy()
        assert loaded(saved(x)).to_dense().numpy().tobytes() == dense.tobytes()
        if x.ndim == 2 and x.dtype is mt.float32 and (abs(dense) < 1e30).all():
            expected = dense.sum(1, keepdims=True, dtype=float)
            np.testing.assert_allclose(x @ mt.ones(x.shape[1], 1), expected, atol=1e-3 * abs(dense).max(initial=1))


def loads(file, load=mt.load):
    try:
        value = load(io.BytesIO(file) if isinstance(file, bytes) else file)
    except (RuntimeError, pickle.UnpicklingError) as error:
        assert str(error).startswith("load: cannot read")
        return False
    use(value)
    return True


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def test_the_fields_of_safetensors_files():
    files = [FIXTURE.read_bytes(), *(saved(sparse(mt, name)) for name in LAYOUTS)]
    files.append(saved([whole := mt.arange(12.0).view(3, 4), whole.t()[1:], whole[0, :1].expand(2, 2)]))
    files += [saved(SETTINGS), saved(mt.nn.BatchNorm1d(1).state_dict()), saved({"a": whole, "b": whole, "c": whole[1]})]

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


def opcodes_of(data, count=1):
    """Those of the first pickles in these bytes, and the bytes that follow."""
    file = io.BytesIO(data)
    starts = [start for _ in range(count) for _, _, start in pickletools.genops(file)]
    return [data[start:end] for start, end in zip(starts, [*starts[1:], file.tell()])], file.read()


def parts_of(data):
    """The opcodes of one of PyTorch's files, and its storages: a zip file's by name, and an older one's as they lie."""
    if not data.startswith(b"PK"):
        return opcodes_of(data, 5)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return opcodes_of(members["data.pkl"])[0], {name: x for name, x in members.items() if name.startswith("data/")}


def with_other_opcodes(source, files):
    """One of these files, each of which `parts_of` has taken apart, with up to two opcodes replaced or lost."""
    opcodes, storages = source.choice(files)
    opcodes = list(opcodes)
    for _ in range(source.randrange(3)):
        at = source.randrange(len(opcodes))
        alike = [opcode for opcode in source.choice(files)[0] if opcode[:1] == opcodes[at][:1]]
        opcodes[at] = source.choice(source.choice([*PICKLED, opcodes, alike or opcodes, [b""]]))
    if isinstance(storages, bytes):
        return b"".join(opcodes) + scratched(source, storages)
    return zipped(b"".join(opcodes), **{name: scratched(source, data) for name, data in storages.items()})


@pytest.mark.parametrize("form", ["zip", "older"])
def test_the_opcodes_of_pytorchs_files(form, torch):
    values = [sparse(torch, name) for name in LAYOUTS] + [torch.ones(3, 4).t()[1:], torch.nn.Linear(2, 2).state_dict()]
    values.append([torch.ones(2).to(torch.float8_e5m2), torch.Size([2]), torch.device("cuda:0"), {1}, 1j, b"\xff"])
    values += [small(torch)["model"], torch.ones(2, 3, device="meta"), SETTINGS, SCALARS, ARRAYS]
    files = [WRITERS[form](value, torch, pickle_protocol=protocol) for value in values for protocol in (2, 5)]
    files = list(map(parts_of, [*files, *[older(FROM_PYTHON_2, bytes(12))] * (form == "older")]))
    search(lambda source: loads(with_other_opcodes(source, files)))


@pytest.mark.parametrize("form", ["ours", *WRITERS])
def test_the_bytes_of_files(form, request, tmp_path):
    """These are on the disk, where a place that makes no sense gives other errors than in memory."""
    torch, path = None if form == "ours" else request.getfixturevalue("torch"), tmp_path / "file"
    data = WRITERS[form](small(torch), torch) if torch else saved(of_every_kind())
    assert not any(loads(data[:length]) for length in range(0, len(data), 13))

    def attempt(source):
        path.write_bytes(damaged(source, data))
        return loads(path)

    search(attempt)


def test_random_states():
    """A state is taken up, and gives the same draws each time, or it is refused and changes nothing."""
    try:
        mt.random.use_pytorch_numbers()
        generators = [mt.Generator()]
    finally:
        mt.random.use_pytorch_numbers(False)
    generators.append(mt.Generator())
    states = [generator.get_state() for generator in generators]

    def drawn(generator):
        draws = mt.rand(700, generator=generator), mt.randint(7, (3,), generator=generator)
        assert all(((x >= 0) & (x < end)).all() for x, end in zip(draws, (1, 7)))
        return [x.tolist() for x in draws], mt.randn(3, generator=generator).numpy().tobytes()

    def attempt(source):
        before, data = source.choice(states), source.choice(states).numpy().tobytes()
        start, end = source.choice([(0, 32), (-64, None), (0, None)])  # the counts and flags are at the two ends
        (data := bytearray(data))[start:end] = damaged(source, data[start:end])
        state, generator = mt.tensor(np.frombuffer(data, np.uint8)), mt.Generator().set_state(before)
        try:
            generator.set_state(state)
        except RuntimeError as error:
            assert str(error).startswith("set_state: ") and mt.equal(generator.get_state(), before)
            return False
        assert drawn(generator) == drawn(generator.set_state(state))
        return True

    search(attempt)


def test_views_of_buffers_storages_and_mapped_files(tmp_path):
    """A tensor that is made holds the bytes that NumPy finds there, and so lies within them."""
    (path := tmp_path / "file").write_bytes(data := bytes(range(48)))

    def attempt(source):
        def number():
            return source.choice(source.choice([range(5), range(5), range(-2, 50), NUMBERS[:-2]]))

        name, count, offset = source.choice(["uint8", "int16", "float32", "complex128"]), number(), number()
        dtype, size, shape, strides = getattr(mt, name), np.dtype(name).itemsize, [count], [1]
        way = source.choice(["frombuffer", "from_file", "set_"])
        try:
            if way == "frombuffer":
                found = mt.frombuffer(bytearray(data), dtype=dtype, count=count, offset=offset)
                start, whole, shape = offset, data, [(len(data) - offset) // size if count < 0 else count]
            elif way == "from_file":
                found = mt.asarray(mt.UntypedStorage.from_file(path, nbytes=count), dtype=dtype)
                start, whole, shape = 0, data[:count], [count // size]
            else:
                shape, strides = ([number() for _ in range(source.choice([1, 2, 2]))] for _ in range(2))
                first = source.choice([0, 16])
                found = mt.empty(0, dtype=dtype).set_(mt.UntypedStorage(list(data))[first:], offset, shape, strides)
                start, whole = offset * size, data[first:]
        except (RuntimeError, ValueError) as error:
            assert str(error).startswith((way, "as_strided")), error
            return False
        assert found.shape == tuple(shape)
        if 0 < math.prod(shape) < 10_000:
            steps = [stride * size * (n > 1) for n, stride in zip(shape, strides)]
            assert found.clone().numpy().tobytes() == np.ndarray(shape, name, whole, start, steps).tobytes()
        return True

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

"""Storage and strides, memory formats, and the wider unsigned dtypes."""

import numpy as np
import pytest
from table import all_rows
from table.row import substitute, x

import microtorch as mt
from microtorch import nn
from microtorch.autograd import gradcheck

UNSIGNED = ["uint16", "uint32", "uint64"]


def test_an_offset_counts_from_the_start_of_the_storage(device):
    whole = mt.arange(12, device=device)
    part = whole[3:9].detach()
    assert (whole.storage_offset(), part.storage_offset(), part[::2][1].storage_offset()) == (0, 3, 5)
    assert part.as_strided((2,), (4,)).tolist() == [3, 7] and part.as_strided((2,), (11,), 0).tolist() == [0, 11]
    part.as_strided((2,), (1,), 10).zero_()
    assert whole.tolist() == [*range(10), 0, 0]


def test_a_borrowed_array_is_all_of_its_storage():
    part = mt.from_numpy(np.arange(10.0)[4:8])
    assert part.storage_offset() == 0 and part.as_strided((2,), (3,), 0).tolist() == [4, 7]
    for size, stride, offset in [((5,), (1,), 0), ((1,), (1,), -1), ((2,), (2**62,), 0), ((), (), 2**70)]:
        with pytest.raises(RuntimeError, match="storage of 4"):
            part.as_strided(size, stride, offset)


@pytest.mark.parametrize("view", [lambda a: a.T, lambda a: a[1:, ::2], lambda a: a[:1].expand(3, 4)])
def test_the_gradient_of_a_strided_view_follows_the_memory(view):
    assert gradcheck(lambda a: view(a * 1).as_strided((2, 2), (2, 0)), mt.randn(3, 4).double().requires_grad_())


def test_a_write_through_a_strided_view_is_recorded():
    def write(a, b):
        (whole := a * 1).as_strided((2, 2), (3, 1), 1).mul_(b)
        return whole

    assert gradcheck(write, [mt.randn(n).double().requires_grad_() for n in (7, 2)])


def test_a_recorded_write_beyond_the_tensor_is_refused_in_the_backward_pass():
    part = mt.zeros(100)[50:52].detach()
    part.as_strided((60,), (1,), 0).copy_(mt.ones(60, requires_grad=True))
    with pytest.raises(RuntimeError, match="beyond its tensor"):
        part.sum().backward()


def test_resizing_keeps_the_storage_while_that_is_long_enough():
    whole = mt.arange(6.0)
    part = whole[1:3].resize_(2, 2)
    assert part.tolist() == [[1, 2], [3, 4]] and part.data_ptr() == whole[1:].data_ptr()
    assert part.resize_(8)[:5].tolist() == [1, 2, 3, 4, 5]
    assert part.set_(whole).is_set_to(whole) and part.set_().shape == (0,)
    with pytest.raises(RuntimeError, match="requires grad"):
        whole.requires_grad_().resize_(2)


def test_a_new_tensor_has_the_strides_asked_for():
    made = mt.ones(1).double().new_empty_strided((2, 3), (1, 4), requires_grad=True)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 4), mt.float64) and made.is_leaf


def test_a_view_as_another_dtype_must_be_aligned():
    raw = mt.tensor([0, 0, 128, 63, 0], dtype=mt.uint8)
    assert raw[:4].view(dtype=mt.float32).tolist() == [1.0]
    with pytest.raises(RuntimeError, match="whole elements"):
        raw[1:].view(mt.float32)


@pytest.mark.parametrize(("name", "shape"), [("channels_last", (2, 3, 4, 5)), ("channels_last_3d", (2, 3, 2, 4, 5))])
def test_each_way_to_put_the_channels_last(name, shape, device):
    last, plain = getattr(mt, name), mt.randn(shape, device=device)
    ways = [
        plain.contiguous,
        plain.clone,
        plain.to,
        plain.double,
        lambda **how: mt.zeros_like(plain, **how) + plain[:0].sum(),
    ]
    for way in ways:
        result = way(memory_format=last)
        assert result.movedim(1, -1).is_contiguous() and result.is_contiguous(memory_format=last)
        assert result.shape == shape and (way is ways[-1] or (result == plain).all())
        assert result.contiguous(memory_format=last) is result and result.to(memory_format=last) is result
        assert not result.is_contiguous() and result.to(memory_format=mt.contiguous_format).is_contiguous()
    assert not plain.is_contiguous(memory_format=last) and not plain[0].is_contiguous(memory_format=last)
    with pytest.raises(RuntimeError, match=f"{len(shape)} dimensions"):
        plain[0].contiguous(memory_format=last)


def test_a_model_with_its_channels_last_trains_alike():
    trained = []
    for layout in (mt.contiguous_format, mt.channels_last):
        mt.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3), nn.Flatten())
        optimizer, images = mt.optim.SGD(model.parameters(), 0.1, 0.9), mt.randn(2, 3, 7, 7)
        model.to(memory_format=layout)
        for _ in range(2):
            optimizer.zero_grad()
            model(images.to(memory_format=layout)).square().mean().backward()
            optimizer.step()
        assert model[0].weight.is_contiguous(memory_format=layout)
        trained.append(list(model.parameters()))
    for plain, last in zip(*trained):
        mt.testing.assert_close(plain, last)


@pytest.mark.parametrize("name", UNSIGNED)
def test_unsigned_numbers_keep_their_top_bit(name):
    dtype, top = getattr(mt, name), int(np.iinfo(name).max)
    array = np.random.default_rng(0).integers(top, size=5000, dtype=name, endpoint=True)
    values = mt.tensor(array)
    assert values.dtype is dtype and mt.iinfo(dtype).max == top and not dtype.is_signed
    assert mt.tensor([top, 0], dtype=dtype).tolist() == [top, 0] == [mt.full((), top, dtype=dtype).item(), 0]
    for ours, numpys in [
        (values.sort().values, np.sort(array)),
        (values.topk(3).values, np.sort(array)[:-4:-1]),
        (values.max(), array.max()),
        (values.argmin(), array.argmin()),
        (values.unique(), np.unique(array)),
        ((values[:2500] % 9 + (top - 8)).unique(), np.unique(array[:2500] % 9 + (top - 8))),
        (values.double(), array.astype(float)),
        (values > top // 2, array > top // 2),
        ((values * 3) ^ (values >> 5), (array * 3) ^ (array >> 5)),
        (mt.searchsorted(values.sort().values, values), np.searchsorted(np.sort(array), array)),
        (mt.isin(values, values[:9]), np.isin(array, array[:9])),
    ]:
        np.testing.assert_array_equal(ours.numpy(), numpys, strict=True)
    assert (values * 0.5).dtype is mt.float32
    with pytest.raises(RuntimeError, match="do not promote"):
        values + values.long()


@pytest.mark.parametrize("name", UNSIGNED)
def test_every_op_treats_small_unsigned_numbers_as_it_does_bytes(name):
    def outcome(row, sample, dtype):
        rng = np.random.default_rng(0)

        def make(operand):
            return mt.tensor(rng.integers(1, 3, operand.shape).astype(dtype) if isinstance(operand, x) else operand)

        args, kwargs = substitute(sample, make)
        result = row.bind(mt)(*args, **kwargs)
        parts = [np.asarray(part) for part in (result if isinstance(result, tuple | list) else [result])]
        return [(part.astype("uint8") if part.dtype.kind in "biu" else part).tolist() for part in parts]

    compared, differing = 0, set()
    for row in (row for row in all_rows() if "int64" in row.dtypes):
        for sample in row.samples:
            try:
                found = [repr(outcome(row, sample, dtype)) for dtype in ("uint8", name)]
            except (RuntimeError, TypeError, NotImplementedError, OverflowError):  # as for a negative number
                continue
            compared += 1
            differing |= {str(row)} if found[0] != found[1] else set()
    assert compared > 400 and not differing


def test_an_offset_without_a_size_is_refused():
    with pytest.raises(TypeError, match="set_: .*needs a size"):
        mt.empty(0).set_(mt.ones(4).untyped_storage(), 1)


def test_a_copy_may_be_viewed_as_another_dtype():
    assert mt.view_copy(mt.ones(1).expand(2), mt.int32).tolist() == [0x3F800000] * 2


def test_arguments_that_cannot_be_meant_are_explained():
    with pytest.raises(IndexError, match=r"x\[tuple\(parts\)\]"):
        mt.eye(2)[[slice(None), 0]]
    with pytest.raises(RuntimeError, match="no 3 equal parts"):
        mt.hsplit(mt.eye(4), np.int64(3))
    with pytest.raises(TypeError, match="to_dense"):
        mt.eye(2).to_sparse().to_dense(nonsense=True)

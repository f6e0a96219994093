"""Storages. Each test runs on PyTorch too."""

import numpy as np
import pytest


@pytest.fixture(params=["microtorch", "torch"])
def torch(request):
    return pytest.importorskip(request.param)


def test_views_have_their_bases_storage(torch):
    x = torch.arange(6, dtype=torch.int16)
    storage = x.view(2, 3).T[1:].untyped_storage()
    assert torch.is_storage(storage) and not torch.is_storage(x) and storage.device == x.device
    assert (storage.data_ptr(), storage.nbytes(), storage.element_size()) == (x.data_ptr(), 12, 1)
    assert bytes(storage.tolist()) == np.arange(6, dtype=np.int16).tobytes()
    twin = storage.clone()
    storage.fill_(0)[0] = 7
    assert x.tolist() == [7, 0, 0, 0, 0, 0]
    storage.copy_(twin)
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_a_tensor_can_be_set_onto_a_storage(torch):
    x = torch.arange(6.0)
    assert x[4:].storage().tolist() == x.tolist() and x.storage().dtype == x.dtype
    for storage in x.storage(), x.untyped_storage():
        assert torch.empty(0).set_(storage).equal(x)
        assert torch.empty(0).set_(storage, 1, (2, 2), (1, 2)).tolist() == [[1, 3], [2, 4]]
    torch.empty(0).set_(x.untyped_storage(), 2, (2, 1)).neg_()
    assert x.tolist() == [0, 1, -2, -3, 4, 5]


@pytest.mark.parametrize("start", [8, 3])
@pytest.mark.parametrize("shared", [False, True])
def test_a_slice_of_a_mapped_file_is_a_tensors_whole_storage(torch, tmp_path, start, shared):
    path = tmp_path / "numbers"
    path.write_bytes(bytes(start) + np.arange(4.0).tobytes())
    storage = torch.UntypedStorage.from_file(str(path), shared, start + 32)
    x = torch.asarray(storage[start:], dtype=torch.uint8).view(torch.float64)
    assert (x * 2).tolist() == [0, 2, 4, 6] and x.untyped_storage().nbytes() == 32 and x.storage_offset() == 0
    storage[0] = 1
    assert path.read_bytes()[0] == shared
    with pytest.raises(RuntimeError):
        torch.UntypedStorage.from_file(str(path), False, 1000)

"""Fourier transforms that are large enough for threads, frequencies, windows, and special functions' accuracy."""

import numpy as np
import pytest
import scipy.signal
from reducing.test_sums_and_softmax import at_each_thread_count
from scipy import special

import microtorch as mt
from microtorch._kernels.borrowed import share_out


@pytest.mark.parametrize(("shape", "dims"), [((1, 37, 30, 33), (2, 3)), ((64, 700), (0,)), ((300, 200), (1, 0))])
def test_large_transforms_and_their_gradients_at_any_thread_count(shape, dims):
    x = mt.randn(shape, dtype=mt.float64, requires_grad=True)
    spectrum = at_each_thread_count(lambda: mt.fft.rfftn(x.detach(), dim=dims))
    np.testing.assert_allclose(spectrum, np.fft.rfftn(x.detach().numpy(), axes=dims), atol=1e-10)
    again = mt.fft.irfftn(mt.fft.rfftn(x, dim=dims), [shape[d] for d in dims], dims)
    (again.square().sum() / 2).backward()
    assert mt.allclose(again, x) and mt.allclose(x.grad, x)


def test_an_error_on_another_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        share_out(lambda piece: 1 / (piece - 7), range(8))


@pytest.mark.parametrize("n", [1, 4, 7])
def test_frequencies(n):
    for name in "fftfreq", "rfftfreq":
        np.testing.assert_allclose(getattr(mt.fft, name)(n, 0.3), getattr(np.fft, name)(n, 0.3), 1e-6)


@pytest.mark.parametrize("name", mt.signal.windows.__all__)
def test_windows(name):
    options = {
        "gaussian": {"std": 2.0},
        "general_cosine": {"a": [0.4, 0.3, 0.2]},
        "general_hamming": {"alpha": 0.7},
        "kaiser": {"beta": 12.0},
    }.get(name, {})
    for points, sym in (0, True), (1, True), (1, False), (6, True), (6, False), (7, False):
        wanted = getattr(scipy.signal.windows, name)(points, sym=sym, **options)
        found = getattr(mt.signal.windows, name)(points, sym=sym, dtype=mt.float64, **options)
        np.testing.assert_allclose(found, wanted, atol=1e-14)
        if hasattr(mt, f"{name}_window"):
            np.testing.assert_allclose(getattr(mt, f"{name}_window")(points, not sym), wanted, atol=1e-6)


def test_istft_undoes_stft_where_the_windows_cover_the_signal():
    x, window = mt.randn(2, 1000), mt.hann_window(48)
    spectra = x.stft(64, 16, 48, window, normalized=True, return_complex=True)
    assert mt.allclose(spectra.istft(64, 16, 48, window, normalized=True, length=1000), x, atol=1e-4)
    with pytest.raises(RuntimeError, match="cover each point"):
        spectra.istft(64, 48, 48, window)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", [-1, 0, 1])
def test_the_gamma_functions_are_good_to_a_few_units(order, dtype):
    mpmath = pytest.importorskip("mpmath")
    near = np.geomspace(1e-6, 0.1, 8)
    sizes = np.concatenate([np.geomspace(2e-15, 1e30, 40), np.linspace(0.01, 12, 80), 1 + near, 2 - near]).astype(dtype)
    x = np.concatenate([sizes, -sizes[(sizes < 30) & (sizes % 1 != 0)]])
    with mpmath.workdps(30):
        exact = np.array([float(mpmath.psi(order, v) if order >= 0 else mpmath.loggamma(v).real) for v in x.tolist()])
    found = (mt.tensor(x).polygamma(order) if order >= 0 else mt.tensor(x).lgamma()).numpy()
    scale = np.maximum(abs(exact), (x < 0) | (order == 0))  # only the zeros of `lgamma` at 1 and 2 keep all digits
    assert (abs(found - exact) <= 8 * np.finfo(dtype).eps * scale).all()


def test_the_gamma_functions_at_their_poles_and_zeros():
    x = mt.tensor([0.0, -0.0, -3, 1, 2, np.inf, np.nan])
    np.testing.assert_array_equal(x.lgamma(), [np.inf, np.inf, np.inf, 0, 0, np.inf, np.nan])
    np.testing.assert_array_equal(x.digamma()[[0, 1, 2, 5, 6]], [-np.inf, np.inf, np.nan, np.inf, np.nan])


def test_gradients_at_removable_singularities_and_far_in_a_tail():
    for function, point, slope in (mt.sinc, 0, 0), (mt.special.i1, 0, 0.5), (mt.special.log_ndtr, -1e4, 1e4):
        function(x := mt.tensor(float(point), requires_grad=True)).backward()
        assert x.grad.item() == pytest.approx(slope)


def test_a_slow_function_of_a_large_tensor_is_computed_in_pieces():
    a, x = mt.rand(300, 1, dtype=mt.float64) + 0.1, mt.rand(150, 300, 1, dtype=mt.float64).transpose(0, 2)
    found = at_each_thread_count(lambda: mt.igamma(a, x))
    np.testing.assert_array_equal(found, special.gammainc(a.numpy(), x.numpy()))
    assert found.stride()[1:] == x.stride()[1:]


def test_amplitudes_may_be_a_tensor():
    found = mt.signal.windows.general_cosine(5, a=mt.tensor([0.5, 0.5]))
    np.testing.assert_allclose(found, scipy.signal.windows.hann(5), atol=1e-7)

import pytest

import microtorch
from microtorch.autograd import detect_anomaly, is_anomaly_enabled, set_detect_anomaly


def test_a_nan_gradient_names_its_op_and_line():
    x = microtorch.zeros(2, requires_grad=True)
    with detect_anomaly():
        root = x.sqrt()
        loss = (root * 0).sum()
        with pytest.raises(RuntimeError, match=r"(?s)Sqrt returned nan.*test_anomaly.py.*root = x.sqrt\(\)"):
            loss.backward()
    assert not is_anomaly_enabled()
    (x.sqrt() * 0).sum().backward()
    assert x.grad.isnan().all()


def test_a_nan_from_the_forward_pass_is_traced_to_its_source():
    x = microtorch.tensor([-1.0], requires_grad=True)
    with set_detect_anomaly(True):
        with pytest.warns(UserWarning, match="Log made the first NaN"):
            logs = x.log()
        with pytest.raises(RuntimeError, match=r"(?s)Tanh returned nan.*Log made the first NaN.*logs = x.log\(\)"):
            logs.tanh().sum().backward()


def test_a_clean_graph_passes_to_the_second_order():
    x = microtorch.ones(2, requires_grad=True)
    with detect_anomaly():
        (slope,) = microtorch.autograd.grad((x**3).sum(), x, create_graph=True)
        slope.sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_inference_mode_records_nothing():
    x = microtorch.ones(2, requires_grad=True)
    with microtorch.inference_mode():
        assert not (x * 2).requires_grad
    assert not microtorch.inference_mode(lambda: x * 2)().requires_grad
    assert not microtorch.inference_mode()(lambda: x * 2)().requires_grad
    assert microtorch.inference_mode(False)(lambda: x * 2)().requires_grad

"""The global TF32 flags, and solvers that iterate in a lower precision."""

import pytest
import torch
import torch.nn.functional as F

import talweg
from talweg.hvp import selection
from talweg.hvp.precision import use_precision
from tests.curvature.reference import compute_dense_hessian, create_small_data, create_small_net


def read_flags():
    backends = torch.backends
    kernels = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return (
        (backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32),
        [each.fp32_precision for each in kernels],
    )


@pytest.mark.parametrize("precision", ["highest", "tf32"])
@pytest.mark.parametrize("user_precision", ["highest", "high", "medium"])
def test_flags_are_readable_inside_and_restored_after(precision, user_precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    torch.set_float32_matmul_precision(user_precision)
    try:
        before = read_flags()
        with use_precision(precision), torch.backends.cudnn.flags(allow_tf32=precision == "tf32"):
            assert read_flags()[0] == (precision == "tf32",) * 2
            assert torch.backends.mkldnn.matmul.fp32_precision in ("ieee", "none")
        assert read_flags() == before
        assert torch.get_float32_matmul_precision() == user_precision
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", ["_BFLOAT16", "_DIFFERENCES"])
def test_iterations_in_a_cheaper_setting_are_certified(name, all_rules, monkeypatch):
    cheaper = getattr(selection, name)
    offer = selection.CheaperSetting(cheaper.setting, cheaper.relative_error, 0.01, 0)
    monkeypatch.setattr("talweg.hvp.engine.select_approximations", lambda *_, **__: [offer])
    x, y = create_small_data()
    hessian = talweg.Hessian(
        talweg.Objective(create_small_net().float(), [(x.float(), y)], F.cross_entropy)
    )
    pairs, dense = talweg.eigenpairs(hessian), compute_dense_hessian(create_small_net(), x, y)
    assert (pairs.precision, pairs.method) == (cheaper.setting.precision, cheaper.setting.method)
    vector, value = pairs.vectors[:, 0].double(), pairs.values.item()
    assert value == pytest.approx(torch.linalg.eigvalsh(dense)[-1].item(), rel=1e-5)
    assert (dense @ vector - value * vector).norm() <= 1e-3 * value

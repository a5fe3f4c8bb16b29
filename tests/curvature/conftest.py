import pytest

from talweg.hvp.rules.dispatcher import RuleDispatcher


@pytest.fixture(params=["rules", "autograd"])
def tuned(request, monkeypatch):
    """Run a test once with every rule applied however small the tensors, and once with none."""
    monkeypatch.setattr(RuleDispatcher, "should_apply", lambda *_: request.param == "rules")
    return request.param == "rules"

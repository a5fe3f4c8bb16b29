import pytest

from talweg.hvp.rules import attention_blocks, cross_entropy
from talweg.hvp.rules.dispatcher import RuleDispatcher


@pytest.fixture
def all_rules(monkeypatch):
    """Apply every rule however small the tensors, in blocks of a few rows."""
    monkeypatch.setattr(RuleDispatcher, "should_apply", lambda _, size, *__: size > 0)
    monkeypatch.setitem(attention_blocks._BLOCK_SIZES, "cpu", (3, 60))
    monkeypatch.setitem(cross_entropy._BLOCK_ELEMENTS, "cpu", 1)
    monkeypatch.setattr(cross_entropy, "_MIN_BLOCK_ROWS", 4)

import pytest

from torchquilt.regions.scope import log


@pytest.fixture
def lowered_whole(monkeypatch):
    """Why each graph with shared blocks went through AOTAutograd whole, if any did."""
    reasons = []

    def debug(text, *args, **options):
        if "lowered whole" in text:
            reasons.append(text % args)

    monkeypatch.setattr(log, "debug", debug)
    return reasons

import pytest
import torch


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Before PyTorch 2.10, a test that reaches master weights ends at their refusal."""
    try:
        return (yield)
    except RuntimeError as error:
        if torch.__version__ < "2.10" and "needs PyTorch 2.10" in str(error):
            pytest.skip(str(error))
        raise

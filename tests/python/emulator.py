"""Runs pytest with the CUDA emulator in place of the extension: python emulator.py ARGUMENTS."""

import importlib.machinery
import importlib.util
import os
import sys

os.environ["CUDA_VISIBLE_DEVICES"] = ""


def install():
    import torch  # noqa: F401

    folder = importlib.util.find_spec("scalekeeper").submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec("_native_emulated", folder)
    module = sys.modules["scalekeeper._native"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


# A child process, such as a rank, imports this file too.
install()
if __name__ == "__main__":
    import pytest

    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))

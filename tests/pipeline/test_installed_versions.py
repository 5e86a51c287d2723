"""Finding the versions of the libraries that users' code reaches."""

import importlib.metadata

import numpy as np

from ppa.pipeline.library_versions import installed_versions


def test_versions_are_those_that_the_installer_recorded():
    assert installed_versions(["PIL.Image", "numpy", "json", "ppa.ops", "not_installed"]) == {
        "PIL": importlib.metadata.version("pillow"),
        "numpy": np.__version__,
    }

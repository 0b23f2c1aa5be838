"""The compiled cache follows the source, wherever it has to live."""

import os
import shutil
import subprocess
import sys

from osculate.linalg import compilation

SCRIPT = """
import numpy as np
from osculate.core.bounds import _reduce
print(_reduce(np.ones(1), np.ones(1, bool), np.ones(1), np.ones(1), np.zeros(1), np.full(1, 2.0)))
"""


def test_an_edit_to_another_file_starts_a_new_cache(tmp_path):
    package = tmp_path / "osculate"
    shutil.copytree(compilation.PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    settings = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path)}
    folders = []
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", SCRIPT], env=settings).strip() == b"0"
        folders.append(len(list(tmp_path.glob("osculate-*"))))
        with (package / "derivatives" / "differences.py").open("a") as source:
            source.write("# An edit.\n")
    assert folders == [1, 2]


def test_a_read_only_package_keeps_the_hash_in_the_users_cache(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    folder = compilation._cache_folder()
    assert not folder.startswith(str(compilation.PACKAGE))
    assert os.path.basename(folder) == os.path.basename(compilation.CACHE_FOLDER)

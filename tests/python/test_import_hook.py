"""The one import hook, as the package and `tessalloc run` use it."""

import sys
import zipfile

from conftest import run
from programs import succeeded


def test_each_action_runs_once_after_its_own_module_whichever_finder_has_it(script, tmp_path):
    with zipfile.ZipFile(tmp_path / "modules.zip", "w") as archive:  # one loader serves both
        archive.writestr("watched.py", "value = 1")
        archive.writestr("other.py", "value = 2")
    script("value = 3", "loaded.py")
    job = script("""
        import sys, loaded
        from tessalloc._support.imports import after_import

        def show(module):
            print(module.value)

        sys.path.append("modules.zip")
        after_import({"watched": show, "loaded": show, "missing": show})
        after_import({"watched": lambda module: print("second")})
        import watched, other
        try:
            import missing
        except ModuleNotFoundError:
            print("none")
    """)
    output = succeeded(run(sys.executable, job, cwd=tmp_path))
    assert output.split() == ["3", "1", "second", "none"]

"""The command line."""

import argparse
import os
import runpy
import sys
from types import ModuleType

from fastclip._clip.patch import patch
from fastclip._diagnose import diagnose


def _patch_new_processes() -> None:
    """Or the ranks that a script launches would clip with torch, and drift from the first."""
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))


def _run_script(script: str, main: ModuleType) -> None:
    """As `python script.py` does. runpy would leave `__file__` relative, and `__main__` ours."""
    main.__file__ = path = os.path.abspath(script)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, vars(main))


def _main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m fastclip",
        description="With no command: print the build, check each back end and time a clip.",
    )
    run = parser.add_subparsers(dest="command").add_parser(
        "run", help="run a script with torch's clipping functions replaced by fastclip's"
    )
    run.add_argument("-m", action="store_true", help="`script` names a module, as in `python -m`")
    run.add_argument("script")
    run.add_argument("args", nargs="*", help="passed to the script")
    # argparse sees no further than the script, whose own arguments must arrive untouched.
    end = 4 if sys.argv[2:3] == ["-m"] else 3
    options = parser.parse_args(sys.argv[1:end])
    if options.command is None:
        return diagnose()
    if not (options.m or os.path.isfile(options.script)):
        parser.error(f"no such script: {options.script}")
    sys.argv = [sys.argv[2], *sys.argv[end:]]
    patch()
    _patch_new_processes()
    main = sys.modules["__main__"] = ModuleType("__main__")
    if options.m:
        # What `python -m` calls. `run_module` would put our `__main__` back before exit handlers.
        runpy._run_module_as_main(options.script)  # type: ignore[attr-defined]
    else:
        _run_script(options.script, main)
    return 0


if __name__ == "__main__":
    sys.exit(_main())

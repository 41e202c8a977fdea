"""Makes a virtual environment for `make gpu`, with the torch of the Python that runs this.

python scripts/gpu_environment.py build/gpu

The environment sees that Python's packages, also if it is a virtual one itself, and never changes them.
"""

import subprocess
import sys
import venv
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(directory: Path) -> None:
    try:
        torch = version("torch")
    except PackageNotFoundError:
        sys.exit(f"{sys.executable} has no torch. Name a Python that has: make gpu PYTHON=/path/to/python")
    venv.create(directory, symlinks=True)
    python = directory / "bin" / "python"
    (packages,) = directory.glob("lib/python*/site-packages")
    borrowed = (
        f"import site; site.addsitedir({path!r})\n" for path in sys.path if path.endswith("-packages")
    )
    (packages / "machine.pth").write_text(f"{ROOT / 'src'}\n" + "".join(borrowed))
    (pin := directory / "torch.txt").write_text(f"torch=={torch}\n")

    def succeeds(*arguments: str | Path) -> bool:
        return not subprocess.call([python, *arguments], cwd=ROOT)

    has_pip = succeeds("-m", "pip", "--version") or succeeds("-m", "ensurepip")
    if has_pip and succeeds("-m", "pip", "install", "-q", "--retries=1", "-c", pin, "-e", ".[test]"):
        return
    print("pip could not install, so only Onward is added to this machine's packages.", flush=True)
    # This registers the recipes, and unlike an install it needs no recent setuptools.
    if not succeeds("-c", "import setuptools; setuptools.setup()", "-q", "egg_info", "-e", packages):
        sys.exit(f"Install setuptools 61 or later for {sys.executable}, or give pip a package registry.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

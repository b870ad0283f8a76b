"""Set up Debian's Python, NumPy and onnx for the architectures that PyPI has no wheels of them for.

Each goes in `.tools/roots/ARCH`, with regblock's other dependencies from PyPI in its `opt/site`.
"""

import subprocess
import sys
import tomllib

from debian import TOOLS, unpack

SUITE = "forky"  # the first whose NumPy and onnx are new enough, and are built for all three
FOREIGN = ("riscv64", "ppc64le", "s390x")
PACKAGES = ("python3", "python3-numpy", "python3-onnx", "libopenblas0-pthread")


def main() -> None:
    required = tomllib.loads((TOOLS.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    from_pypi = [each for each in required if not each.startswith(("numpy", "onnx"))]
    for architecture in FOREIGN:
        root = TOOLS / "roots" / architecture
        unpack(SUITE, architecture, PACKAGES, root, dependencies=True)
        for library in root.glob("usr/lib/*/openblas-pthread/lib*.so.?"):  # as update-alternatives would
            if not (link := library.parent.parent / library.name).exists():
                link.symlink_to(library.relative_to(link.parent))
        if not (stamp := root / "opt/requirements").exists() or stamp.read_text() != " ".join(from_pypi):
            platforms = [f"--platform=manylinux_2_{minor}_{architecture}" for minor in range(17, 40)]
            install = ["install", "--quiet", "--upgrade", "--no-compile", "--only-binary=:all:", *platforms]
            subprocess.run(
                [sys.executable, "-m", "pip", *install, "--target", root / "opt/site", *from_pypi], check=True
            )
            stamp.write_text(" ".join(from_pypi))


if __name__ == "__main__":
    main()

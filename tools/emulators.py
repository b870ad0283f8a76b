"""Set up QEMU 10 and a glibc root folder per architecture, as `.tools/bin/qemu-ARCH`.

Debian 13's QEMU is static, so it also runs on Debian 12, whose own QEMU lacks what the RVV tests need.
QEMU has no AVX-512, so SIMDe's headers are unpacked as well.
"""

import platform

from debian import ARCHITECTURES, TOOLS, unpack

SUITE = "trixie"
LAUNCHER = """#!/bin/sh
tools=$(dirname "$(readlink -f "$0")")/..
export QEMU_LD_PREFIX="${{QEMU_LD_PREFIX:-$tools/emulators/usr/{triple}}}"
exec "$tools/emulators/usr/bin/qemu-{architecture}" "$@"
"""


def main() -> None:
    libraries = [f"libc6-{name}-cross" for name in ARCHITECTURES.values()]
    unpack(SUITE, platform.machine(), ["qemu-user", *libraries], TOOLS / "emulators")
    unpack(SUITE, platform.machine(), ["libsimde-dev"], TOOLS / "simde")
    (TOOLS / "bin").mkdir(exist_ok=True)
    for architecture in ARCHITECTURES:
        triple = f"{architecture.replace('ppc', 'powerpc')}-linux-gnu"
        launcher = TOOLS / "bin" / f"qemu-{architecture}"
        launcher.write_text(LAUNCHER.format(architecture=architecture, triple=triple))
        launcher.chmod(0o755)


if __name__ == "__main__":
    main()

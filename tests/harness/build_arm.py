"""Build FOLDER/python: an aarch64 Python with NumPy and MNN's ARM wheel, which runs under qemu-user.

It needs a Debian machine with the package qemu-user-static, but no root, and it writes only inside FOLDER. The emulated
core is a Cortex-A76, which has half-precision arithmetic. Set QEMU_CPU=cortex-a53 for a core that has none.
"""

import argparse
import getpass
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EMULATOR = "qemu-aarch64-static"
DEBIAN_PACKAGES = ["python3", "libstdc++6"]
WHEELS = ["MNN==3.6.1", "numpy"]
PLATFORMS = ["manylinux2014_aarch64", "manylinux_2_28_aarch64"]


def unpack_debian_packages(root):
    """Have apt fetch the packages and all that they need, as if for an arm64 machine on which nothing is installed."""
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        for folder in ("lists", "archives"):
            Path(scratch, folder, "partial").mkdir(parents=True)
        Path(scratch, "status").touch()
        settings = Path(scratch, "apt.conf")
        settings.write_text(f"""
            #clear APT::Architectures;
            #clear APT::Update;
            #clear DPkg;
            APT {{ Architecture "arm64"; Architectures "arm64"; Sandbox::User "{getpass.getuser()}"; }};
            Acquire::Languages "none";
            Debug::NoLocking "true";
            Dir {{ Cache "{scratch}"; State "{scratch}"; State::status "{scratch}/status"; }};
        """)
        apt = ["apt-get", "-qq", "--config-file", settings]
        subprocess.run([*apt, "update"], check=False)  # a source may lack arm64; the next step fails if that matters
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *DEBIAN_PACKAGES], check=True)
        for package in Path(scratch, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


def install_wheels(root):
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    where = ["--target", root / "usr/lib/python3/dist-packages", "--python-version", version]
    platforms = [f"--platform={name}" for name in PLATFORMS]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--no-deps", "--no-compile"]
    subprocess.run([*pip, *where, *platforms, *WHEELS], check=True)


def write_launcher(path, emulator, root):
    """`-I` keeps this machine's packages away from the emulated Python, and lets it cache its bytecode."""
    command = shlex.join([emulator, "-L", str(root), str(root / "usr/bin/python3"), "-I"])
    path.write_text(f'#!/bin/sh\nexport QEMU_CPU="${{QEMU_CPU:-cortex-a76}}"\nexec {command} "$@"\n')
    path.chmod(0o755)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder.resolve()
    if not (emulator := shutil.which(EMULATOR)):
        sys.exit(f"{EMULATOR} is missing; install Debian's package qemu-user-static")
    launcher, root = folder / "python", folder / "aarch64"
    if not launcher.exists():  # it is written last, so a build that was cut short is done again
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir(parents=True)
        unpack_debian_packages(root)
        install_wheels(root)
        write_launcher(launcher, emulator, root)
    greeting = "import platform, numpy, MNN; print('MNN', MNN.version(), 'on', platform.machine())"
    subprocess.run([launcher, "-c", greeting], check=True)


if __name__ == "__main__":
    main()

"""Reads --container and --container-mounts, and picks the runtime by the image's form and by what is installed."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Sequence

from autolaunch import home
from autolaunch.errors import InputError
from autolaunch.launch.settings import CONTAINER_LIBRARY, Container, Mount

_DOCKER = "docker://"
_LOCAL_SOURCES = ("docker-archive:", "docker-daemon:", "oci-archive:", "oci:")  # Apptainer writes these without //
_MOUNT_FIX = "Write SOURCE, SOURCE:TARGET or SOURCE:TARGET:ro, with commas between the mounts."


def choose_container(image: str, mounts: Sequence[str], *, may_use_srun: bool) -> Container:
    """Return the container that the options ask for. `may_use_srun` is true if our own srun will start the nodes."""
    image = image.strip()
    parsed = tuple(read_mount(text.strip()) for listed in mounts for text in listed.split(",") if text.strip())
    if "://" in image or image.startswith(_LOCAL_SOURCES):
        suits_pyxis = image.startswith(_DOCKER) and ("#" in image or not find_apptainer())
    elif _is_registry_name(image):
        image, suits_pyxis = _DOCKER + image, True
    else:
        image = os.path.abspath(os.path.expanduser(image))
        suits_pyxis = _is_squashfs(image)
    if suits_pyxis and may_use_srun and _has_pyxis():
        return Container(_as_pyxis_writes(image), parsed, "pyxis")
    return Container(image.replace("#", "/") if image.startswith(_DOCKER) else image, parsed, "apptainer")


def read_mount(text: str) -> Mount:
    """Read one entry of --container-mounts.

    >>> read_mount("/data:/mnt/data/:ro")
    Mount(source='/data', target='/mnt/data', is_read_only=True)
    """
    source, *rest = text.split(":")
    flag = rest.pop() if rest and rest[-1] in ("ro", "rw") else ""
    if not source or len(rest) > 1:
        raise InputError(f"--container-mounts cannot read {text}", _MOUNT_FIX)
    source = os.path.abspath(os.path.expanduser(source))
    target = os.path.normpath(os.path.expanduser(rest[0])) if rest and rest[0] else source
    if not os.path.isabs(target):
        raise InputError(f"--container-mounts {text} has a target that is not an absolute path", _MOUNT_FIX)
    if not target.strip("/") or target.startswith(CONTAINER_LIBRARY):
        raise InputError(f"--container-mounts cannot mount anything at {target}", "Choose another target.")
    return Mount(source, target, flag == "ro")


def find_apptainer() -> str | None:
    """Return the path of Apptainer, or else of Singularity, which takes the same options."""
    return home.which("apptainer") or home.which("singularity")


def _is_registry_name(image: str) -> bool:
    """Tell a name such as ubuntu:24.04 from a path. It needs a tag or a `#`, so that a mistyped path is not pulled."""
    return bool(re.fullmatch(r"\w[\w.@/-]*[:#][\w.@/:#-]+", image)) and not os.path.lexists(image)


def _is_squashfs(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(4) == b"hsqs" or path.endswith((".sqsh", ".squashfs"))
    return path.endswith((".sqsh", ".squashfs"))  # it may be only on the nodes


def _as_pyxis_writes(image: str) -> str:
    """Return an image's name in enroot's notation, which has a `#` after the registry.

    >>> _as_pyxis_writes("docker://nvcr.io/nvidia/pytorch:25.06-py3"), _as_pyxis_writes("docker://rocm/pytorch")
    ('nvcr.io#nvidia/pytorch:25.06-py3', 'rocm/pytorch')
    """
    if not image.startswith(_DOCKER):
        return image
    name = image.removeprefix(_DOCKER).removeprefix("docker.io/")  # enroot's default, under another host name
    registry, slash, rest = name.partition("/")
    has_registry = slash and "#" not in name and (registry == "localhost" or re.search(r"[.:]", registry))
    return f"{registry}#{rest}" if has_registry else name


@functools.cache
def _has_pyxis() -> bool:
    """Tell whether Slurm has the pyxis plugin, which shows by the options that it adds to srun's help."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        shown = subprocess.run(["srun", "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        return b"--container-image" in shown.stdout + shown.stderr
    return False

"""Tells the user's files apart from the logs, caches and temporary files that a rehearsal may always write."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator

_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "MPLCONFIGDIR",
)
_HOME_CACHES = ("~/.cache", "~/.triton", "~/.nv", "~/.cupy")
_CHECKPOINT = re.compile(
    r"(?<![a-z0-9])(ckpt|checkpoint|snapshot)|\.(pt|pth|safetensors|distcp|npz|pkl|h5|msgpack|pdparams)$|model\.bin$",
    re.IGNORECASE,
)
_DOWNLOAD = re.compile(r"(^|/)((models|datasets)--|hub/)")  # where Hugging Face and torch.hub keep others' weights
_LOG = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl)$|tfevents")
_LOGGERS_FILE = re.compile(r"^events\.out\.tfevents\.|^metrics\.csv$")
_SCRATCH = re.compile(r"(?<![a-z])(tmp|temp|scratch)", re.IGNORECASE)


def looks_like_checkpoint(name: str) -> bool:
    return bool(_CHECKPOINT.search(name))


class UserFiles:
    """Decides which paths a rehearsal must not change. All paths are absolute, with their symbolic links resolved."""

    def __init__(self, directory: str) -> None:
        """Treat `directory`, the rehearsal's own directory on this node, as none of the user's."""
        self._directory = os.path.realpath(directory)
        self._new_logs: set[str] = set()

    def holds(self, path: str) -> bool:
        """Return whether the path is one of the user's files, and so must stay as it is."""
        if path.startswith((self._directory + "/", "/proc/", "/sys/")) or "__pycache__" in path.split("/"):
            return False
        return not (self.is_temporary(path) or _is_cached(path))

    def is_log(self, path: str, appends: bool) -> bool:
        """Return whether opening the file for writing only adds to a log, or starts one of TensorBoard or Lightning."""
        name = os.path.basename(path)
        if _LOGGERS_FILE.search(name) and not os.path.exists(path):
            self._new_logs.add(path)  # Lightning's CSVLogger rewrites its file when a column is added
        return path in self._new_logs or (appends and (bool(_LOG.search(name)) or not looks_like_checkpoint(name)))

    def note_temporary(self, path: str) -> None:
        """Remember, for all processes, a path that `tempfile` has made.

        A path outside the temporary directories is not remembered, since it is part of a save.
        """
        parent, name = os.path.split(path)
        if parent in _temporary_directories():
            with contextlib.suppress(OSError):
                open(self._marker(name), "w").close()

    def is_temporary(self, path: str) -> bool:
        """Return whether the path is a temporary file.

        Being under /tmp is not enough, since checkpoints go there too.
        """
        for root, rest in _below(_temporary_directories(), path):
            top = rest.partition("/")[0]
            if top.startswith("torchinductor_") or os.path.exists(self._marker(top)):
                return True
            is_scratch = root == "/dev/shm" or _SCRATCH.search(top)
            if is_scratch and top == rest and not looks_like_checkpoint(top) and root != os.getcwd():
                return True
        return False

    def _marker(self, name: str) -> str:
        return os.path.join(self._directory, "temporary-" + name)


def _temporary_directories() -> set[str]:
    chosen = getattr(sys.modules.get("tempfile"), "tempdir", None)
    named = [chosen, *map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp", "/var/tmp", "/dev/shm"]
    return {os.path.realpath(os.fsdecode(path)) for path in named if path}


def _is_cached(path: str) -> bool:
    named = [*map(os.environ.get, _CACHE_VARIABLES), *_HOME_CACHES, sys.pycache_prefix]
    roots = {os.path.realpath(os.path.expanduser(root)) for root in named if root}
    for root, rest in _below(roots, path + "/"):
        # A variable may name a directory that holds everything else too, as in HF_HOME=$SCRATCH.
        others = [os.getcwd(), os.path.realpath(os.path.expanduser("~")), *_temporary_directories()]
        is_shared = any((other + "/").startswith(root + "/") for other in others)
        if _DOWNLOAD.search(rest) or not (is_shared or looks_like_checkpoint(rest.rstrip("/"))):
            return True
    return False


def _below(roots: set[str], path: str) -> Iterator[tuple[str, str]]:
    """Yield each root that contains the path, with the rest of the path."""
    return ((root, path[len(root) + 1 :]) for root in roots if path.startswith(root + "/"))

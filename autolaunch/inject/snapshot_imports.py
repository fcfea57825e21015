"""Makes Python import from a run's snapshot whatever it would import from the tree that was copied.

Directories of that tree get onto sys.path in many ways: `python -m`, PYTHONPATH, an editable install's .pth file, or
the script itself. So the lookup of each directory is redirected, and sys.path stays as it is.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any


def on_host(path: str, mounts: "Iterable[Sequence[Any]]") -> str:
    """Return the host's name for a path in a container. Each mount begins with its source and its target.

    >>> on_host("/data/a", [("/x", "/"), ("/sets", "/data")]), on_host("/database", [("/sets", "/data")])
    ('/sets/a', '/database')
    """
    for source, target, *_ in sorted(mounts, key=lambda mount: -len(mount[1])):
        if (path + "/").startswith(os.path.join(target, "")):
            return os.path.normpath(f"{source}/{path[len(target) :]}")
    return path


class Snapshot:
    def __init__(self, source: str, copy: str, mounts: str = "") -> None:
        """Redirect the tree `source` to its `copy`.

        `mounts` is a container's SOURCE:TARGET,..., through which the tree may have other names.
        """
        self._source, self._copy = os.path.join(source, ""), os.path.join(os.path.realpath(copy), "")
        self._mounts = [mount.rsplit(":", 1) for mount in mounts.split(",") if ":" in mount]

    def counterpart(self, path: str) -> str:
        """Return the copy of a file or directory, or `path` itself if it has none."""
        real = os.path.join(on_host(os.path.realpath(path), self._mounts), "")
        if real.startswith(self._source) and not real.startswith(self._copy):
            copied = os.path.realpath(self._copy + real[len(self._source) :])
            # What was not copied, such as a virtual environment, is a link back into the tree.
            if os.path.join(copied, "").startswith(self._copy) and os.path.exists(copied):
                return copied
        return path

    def search_path(self, first: "list[str]") -> "list[str]":
        """Return the PYTHONPATH that does much the same as `install` in a Python like this one, and keeps `first`."""
        mappings = [getattr(module, "MAPPING", {}) for name, module in list(sys.modules.items()) if "editable" in name]
        others = [
            *filter(None, sys.path),
            *(os.path.dirname(path) for mapping in mappings for path in mapping.values()),
        ]
        return [*map(self.counterpart, first), *(self.counterpart(p) for p in others if self.counterpart(p) != p)]

    def install(self) -> None:
        self._leave_live_script()
        sys.path_hooks.insert(0, self._finder_for)
        for path in list(sys.path_importer_cache):
            if self.counterpart(path) != path:
                del sys.path_importer_cache[path]
        # Other editable installs put a finder of their own into sys.meta_path.
        for place, finder in enumerate(sys.meta_path):
            if "editable" in (module := getattr(finder, "__module__", "")):
                mapping = getattr(sys.modules.get(module), "MAPPING", {})  # setuptools looks there before it answers
                for name, path in mapping.items():
                    mapping[name] = self._module_counterpart(path)
                sys.meta_path[place] = _RedirectedFinder(finder, self)

    def _leave_live_script(self) -> None:
        """Start over on the copy if this Python was given a script of the tree, as by a shell script of the user's."""
        script = getattr(sys, "argv", [""])[0]
        if os.path.isfile(script) and self.counterpart(script) != script:
            with open("/proc/self/cmdline", "rb") as file:
                options = os.fsdecode(file.read()).split("\0")[1 : -1 - len(sys.argv)]
            os.execv(sys.executable, [sys.executable, *options, self.counterpart(script), *sys.argv[1:]])

    def _module_counterpart(self, path: str) -> str:
        """Return the path in the copy, as `counterpart` does, also for a module's path that lacks its .py."""
        copied = self.counterpart(path)
        return copied if copied != path else self.counterpart(path + ".py")[: -len(".py")]

    def _finder_for(self, path: str) -> "Any":
        copied = self.counterpart(path)
        if copied != path:
            for hook in sys.path_hooks:
                try:
                    return hook(copied)
                except ImportError:
                    pass
        raise ImportError("not in the snapshot")  # Python then tries its other hooks


class _RedirectedFinder:
    def __init__(self, finder: "Any", snapshot: Snapshot) -> None:
        self._finder, self._snapshot = finder, snapshot

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        spec = self._finder.find_spec(name, path, target)
        if not (spec and spec.has_location) or self._snapshot.counterpart(spec.origin) == spec.origin:
            return spec
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, self._snapshot.counterpart(spec.origin))

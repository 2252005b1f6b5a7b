"""Reads from this interpreter's own command line which libraries its program is going to import.

A spare has no running rank to learn that from. The program's files are parsed, and none is run.
"""

from __future__ import annotations

import ast
import os
import re
import sys
from pathlib import Path
from typing import Callable, Iterator

from rollcall._adapters import PATCHERS

MOST_FILES = 200
# What comes after such a line may depend on it, and so must not be imported ahead of time.
CHANGES_ENVIRONMENT_OR_PATH = re.compile(
    r"environ(\[.*\]\s*\+?=[^=]|\.(setdefault|update|pop)\()|putenv\(|load_dotenv\(|sys\.path\b"
)


class Imports:
    def __init__(self, libraries: tuple[str, ...], read_source: Callable[[str], bytes]) -> None:
        """Raises OSError or SyntaxError if the program could not even start."""
        # In the program's order. "transformers:Trainer" is a name to take from a module.
        self.found: list[str] = []
        # Those that the program imports whatever happens.
        self.needed: set[str] = set()
        self._libraries = libraries
        self._read_source = read_source
        self._read: set[Path] = set()
        # It has come to a line on which later imports may depend.
        self.has_stopped = False
        # The interpreter's own arguments end where the program's begin.
        words = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[:-1]
        target = re.sub(r"^-\w*?[cm](?=.)", "", words[-len(sys.argv)])
        self._folders = [Path.cwd()]
        if sys.argv[0] == "-c":
            self._scan(target.encode(), Path.cwd() / "-c", needed=True)
        elif sys.argv[0] == "-m":
            self._folders += map(Path, sys.path)
            files = list(self._files_of(f"{target}.__main__", self._folders))
            self._folders = [Path.cwd(), *(file.parents[1] for file in files[:1])]
            for file in files:
                self._follow(file, needed=True)
        else:
            script = Path(sys.argv[0]).resolve()
            script = script / "__main__.py" if script.is_dir() else script
            self._folders = [script.parent]
            if script.suffix not in (".pyc", ".pyz", ".zip"):
                self._scan(read_source(str(script)), script, needed=True)

    def neighbours(self) -> dict[str, str]:
        """The modules beside the program, which hide installed ones of the same name."""
        files = [*self._folders[0].glob("*.py"), *self._folders[0].glob("*/__init__.py")]
        return {(x.parent if x.stem == "__init__" else x).stem: str(x) for x in files}

    @staticmethod
    def _files_of(module: str, folders: list[Path]) -> Iterator[Path]:
        """Those of its packages, and then its own."""
        parts = module.split(".")
        for folder in folders:
            stems = [folder.joinpath(*parts[: i + 1]) for i in range(len(parts))]
            files = [x for stem in stems for x in (stem / "__init__.py", Path(f"{stem}.py"))]
            if existing := [file for file in files if os.path.isfile(file)]:
                return iter(existing)
        return iter(())

    def _follow(self, file: Path, needed: bool) -> None:
        if file in self._read or len(self._read) >= MOST_FILES:
            return
        self._read.add(file)
        try:
            self._scan(self._read_source(str(file)), file, needed)
        except (OSError, SyntaxError, ValueError):
            # The program may never get there, and what it would have done is unknown.
            self.has_stopped = True

    def _scan(self, source: bytes, file: Path, needed: bool) -> None:
        tree = ast.parse(source, str(file))
        lines = enumerate(source.decode(errors="replace").split("\n"), 1)
        scene = next(
            (number for number, line in lines if CHANGES_ENVIRONMENT_OR_PATH.search(line)), None
        )
        imports = [x for x in ast.walk(tree) if isinstance(x, (ast.Import, ast.ImportFrom))]
        for node in sorted(imports, key=lambda node: node.lineno):
            # An indented import may run after any line of the file.
            if scene is None or (node.lineno < scene and node in tree.body):
                self._take(node, file, needed and node in tree.body)
        self.has_stopped = self.has_stopped or scene is not None

    def _take(self, node: ast.Import | ast.ImportFrom, file: Path, needed: bool) -> None:
        folders = self._folders
        if isinstance(node, ast.Import):
            wanted = [(alias.name, "") for alias in node.names]
        else:
            wanted = [(node.module or "", alias.name) for alias in node.names]
            folders = list(file.parents)[node.level - 1 : node.level] if node.level else folders
        for module, name in wanted:
            if self.has_stopped:
                return
            library = module.partition(".")[0]
            if library in PATCHERS:
                self.has_stopped = True
                return
            own = list(self._files_of(f"{module}.{name}".strip("."), folders))
            for each in own:
                self._follow(each, needed)
            if not own and library in self._libraries:
                self.found += [library, f"{module}:{name}" if name else module]
                self.needed.update([library] * needed)

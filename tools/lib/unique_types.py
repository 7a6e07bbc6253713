"""Fails if two of the given C++ files define a type of one name in one namespace.

The compiler never sees both, and the linker keeps the destructor of either for both.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# clang-format puts namespaces, and the types directly inside them, at the left margin.
NAMESPACE = re.compile(r"namespace ?([\w:]*) \{$")
TYPE = re.compile(r"(?:class|struct|union|enum(?: class)?) (?:\S+ )??(\w+)(?: final)?(?: : .*)? \{")


def types_in(path: str) -> Iterator[str]:
    """Yields the full names of the types that are inside a namespace, but no unnamed one."""
    namespaces: list[str] = []
    for line in Path(path).read_text().splitlines():
        if opened := NAMESPACE.match(line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif namespaces and all(namespaces) and (defined := TYPE.match(line)):
            yield "::".join([*namespaces, defined[1]])


def main() -> int:
    files_of: dict[str, set[str]] = defaultdict(set)
    for path in sys.argv[1:]:
        for name in types_in(path):
            files_of[name].add(path)
    clashes = {name: files for name, files in files_of.items() if len(files) > 1}
    for name, files in clashes.items():
        print(f"{name} is defined in {' and '.join(sorted(files))}; rename one")
    return 1 if clashes else 0


if __name__ == "__main__":
    sys.exit(main())

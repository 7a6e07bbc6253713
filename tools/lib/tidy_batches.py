"""Reads paths and prints them in batches, a line each, that can be compiled as one file."""

import re
import sys
from pathlib import Path

MOST_FILES = 12
# This matches what a file defines at its left margin: a type, a constant, a flag or a function.
DEFINITION = re.compile(
    r"^(?:(?:struct|class|enum class|#define) (\w+)|ABSL_FLAG\([^,]+, (\w+)"
    r"|[\w\[][^(=\n]*[ *&](\w+)(?:\(| =| \{|;))",
    re.MULTILINE,
)


def names_in(path: str) -> set[str]:
    text = re.sub(
        r"(?m)^(namespace|using namespace|using enum|using \w+::) ?.*", "", Path(path).read_text()
    )
    return {"".join(groups) for groups in DEFINITION.findall(text)}


def family_of(path: str) -> str:
    """Files of one family open the same namespaces, and include much the same headers."""
    if "hwy/" in Path(path).read_text():
        return path
    parts = Path(path).parts
    # Beside a `main`, what the lambdas of a helper throw would count as leaving `main`.
    is_apart = parts[0] == "shardtensor" or parts[1] in ("fake_cuda", "support", "series")
    return "/".join(parts[: 2 if is_apart else 1])


def main() -> None:
    batches: list[tuple[str, set[str], list[str]]] = []
    for path in sys.stdin.read().split():
        family, names = family_of(path), names_in(path)
        for other, taken, paths in batches:
            if other == family and len(paths) < MOST_FILES and not taken & names:
                taken.update(names)
                paths.append(path)
                break
        else:
            batches.append((family, names, [path]))
    for paths in sorted((batch[2] for batch in batches), key=len, reverse=True):
        print(*paths)


if __name__ == "__main__":
    main()

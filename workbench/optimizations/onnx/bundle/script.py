"""A bundle's Python: run.py, joined from its parts, and beside it those of our modules that it imports."""

import ast
import re
import sys
from collections import defaultdict
from pathlib import Path

_PARTS = f"{__package__}.parts"
_ROOT = Path(__file__).parents[4]
_ENDING = 'if __name__ == "__main__":\n    print_answers(answer, sys.argv[1:])'  # of a part that takes no options


def scripts(part: str) -> dict[str, str]:
    """Each file's text, by its name."""
    files, bodies = dict[str, str](), dict[str, str]()
    plain, named = set[str](), defaultdict[str, set[str]](set)

    def copy(module: str) -> str:
        """Returns its name in the bundle, where there are no packages."""
        name = module.rpartition(".")[2]
        files[f"{name}.py"] = re.sub(r"(?m)^from (workbench\S+)", lambda found: f"from {copy(found[1])}", _read(module))
        return name

    def join(module: str) -> None:
        """Its body comes after those of the parts that it imports."""
        source = _read(module)
        imports = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            if isinstance(node, ast.Import):
                plain.add(ast.unparse(node))
            elif (origin := str(node.module)).startswith(_PARTS):
                join(origin)
            else:
                origin = copy(origin) if origin.startswith("workbench.") else origin
                named[origin].update(alias.name for alias in node.names)
        bodies.setdefault(module, "\n".join(source.split("\n")[imports[-1].end_lineno :]).strip())

    def group(line: str) -> int:
        """The standard library, then other packages, then the bundle's own modules."""
        top = re.split(r"[ .]", line)[1]
        return 0 if top in sys.stdlib_module_names else 2 if f"{top}.py" in files else 1

    join(main := f"{_PARTS}.{part}")
    if "__main__" not in bodies[main]:
        bodies["ending"] = _ENDING
    lines = [*sorted(plain), *(f"from {origin} import {', '.join(sorted(named[origin]))}" for origin in sorted(named))]
    groups = ("\n".join(line for line in lines if group(line) == number) for number in range(3))
    head = "\n\n".join([f'"""{ast.get_docstring(ast.parse(_read(main)))}\n"""', *filter(None, groups)])
    return {"run.py": f"{head}\n\n" + "\n\n\n".join(bodies.values()) + "\n", **files}


def _read(module: str) -> str:
    return _ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")

"""Cuts one operator's code out of an adapter's modules, without importing them."""

import ast
import importlib.util
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from conformance._core.contract import Adapter
from conformance._core.errors import CannotJudge

_HEADER = '"""Runs the operator in case.json on tensors.npz. Exits 1 if the result is wrong."""'
_ERRORS = "Refused = Unavailable = RuntimeError"
_FOOTER = 'if __name__ == "__main__":\n    raise SystemExit(main(prepare))'

Statement = tuple[ast.stmt, str]


def make_script(adapter: Adapter, operator: str, code: str = "") -> str:
    for module in adapter.operators:
        seen: set[str] = set()
        statements = [*_inlined(module, seen), *_inlined(f"{__package__}.harness", seen)]
        narrowed = [_narrowed(node, text, operator) for node, text in statements]
        if all(narrowed):
            used = _used([statement for statement in narrowed if statement])
            imports = [x for node, x in used if isinstance(node, ast.Import | ast.ImportFrom)]
            rest = (text for _, text in used if text not in imports)
            head = "\n".join([_HEADER, "", *dict.fromkeys(imports), "", _ERRORS])
            return "\n\n\n".join([head, *rest, *filter(None, [code]), _FOOTER]) + "\n"
    raise CannotJudge(f"the {adapter.name} adapter has no entry for the operator {operator}.")


def _inlined(module: str, seen: set[str]) -> Iterator[Statement]:
    """Its statements, with those of its package's modules in place of their imports."""
    top, *inner = module.split(".")
    spec = importlib.util.find_spec(top)
    for name in inner:  # `find_spec` would import the packages that it is in.
        spec = spec and PathFinder.find_spec(name, spec.submodule_search_locations)
    assert spec is not None
    seen.add(module)
    source = Path(str(spec.origin)).read_text(encoding="utf-8")
    for node in ast.parse(source).body:
        origin = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        if origin.partition(".")[0] in ("conformance", top):
            yield from () if origin in (*seen, "conformance") else _inlined(origin, seen)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            yield node, "\n".join(source.splitlines()[first - 1 : node.end_lineno])


def _narrowed(node: ast.stmt, text: str, operator: str) -> Statement | None:
    """``OPERATORS`` keeps one entry. None if it does not have that one."""
    if "OPERATORS" not in _defined(node) or not isinstance(node, ast.Assign | ast.AnnAssign):
        return node, text
    table = node.value
    keys = table.keys if isinstance(table, ast.Dict) else getattr(table, "elts", ())
    names = [getattr(key, "value", None) for key in keys]
    if operator not in names:
        return None
    if isinstance(table, ast.Dict):
        text = f'OPERATORS = {{"{operator}": {ast.unparse(table.values[names.index(operator)])}}}'
    return ast.parse(text).body[0], text


def _used(statements: list[Statement]) -> list[Statement]:
    """Without the definitions that nothing refers to."""
    wanted, before = {"main", "prepare"}, set[str]()
    while wanted != before:
        before = wanted
        kept = [x for x in statements if not _defined(x[0]) or _defined(x[0]) & wanted]
        wanted = before | {x.id for n, _ in kept for x in ast.walk(n) if isinstance(x, ast.Name)}
    return kept


def _defined(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", ())
    return {target.id for target in targets if isinstance(target, ast.Name)}

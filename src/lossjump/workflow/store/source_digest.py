"""Finds the modules that a result depends on by following imports, and hashes their code."""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

PACKAGE_DIRECTORY = Path(__file__).parents[2]


@cache
def find_imported_modules(roots: tuple[str, ...], skipped: tuple[str, ...] = ()) -> list[Path]:
    """Return `roots` and the modules of `core` and `io` that they import, transitively.

    `roots` and `skipped` are relative to the package. Imports are not followed into the files and
    directories in `skipped`.
    """
    skipped_paths = [PACKAGE_DIRECTORY / name for name in skipped]
    modules = [PACKAGE_DIRECTORY / name for name in roots]
    for path in modules:
        modules += [
            imported_path
            for imported_path in _list_direct_imports(path)
            if imported_path not in modules
            and not any(
                imported_path.is_relative_to(skipped_path) for skipped_path in skipped_paths
            )
        ]
    return sorted(modules)


@cache
def _parse_module(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes())


@cache
def _list_direct_imports(path: Path) -> list[Path]:
    """Return the modules and packages of `core` and `io` that the module at `path` imports."""
    paths = (
        PACKAGE_DIRECTORY.joinpath(*parts[1:end], *tail)
        for parts in (
            name.split(".") for name in _iterate_imported_names(_parse_module(path).body, path)
        )
        if parts[:2] in (["lossjump", "core"], ["lossjump", "io"])
        for end in range(1, len(parts))
        for tail in ([f"{parts[end]}.py"], [parts[end], "__init__.py"])
    )
    return [candidate for candidate in dict.fromkeys(paths) if candidate.is_file()]


def _iterate_imported_names(statements: list[Any], path: Path) -> Iterator[str]:
    """Yield the dotted names that `statements` of the module `path` import, at any depth."""
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package_parts = (
                path.relative_to(PACKAGE_DIRECTORY.parent).parts[: -node.level]
                if node.level
                else ()
            )
            module = [*package_parts, *filter(None, [node.module])]
            yield from (".".join([*module, alias.name]) for alias in node.names)
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            yield from _iterate_imported_names(getattr(node, block, []), path)


@cache
def compute_code_digest(path: Path) -> str:
    """Return a hash of the syntax tree of `path`, without its docstrings and messages.

    Rewording a comment, a docstring, an exception or a log line must not cause retraining.
    """
    tokens: list[str] = []
    stack: list[Any] = [_parse_module(path)]
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
            tokens.append("Raise")
            stack.append(node.exc.func)
        elif isinstance(node, ast.Call) and _is_logger_method(node.func):
            tokens.append("Log")
        elif isinstance(node, ast.AST):
            # Empty fields are skipped, because each version of Python adds some.
            fields = [(n, v) for n in node._fields if (v := getattr(node, n)) not in (None, [])]
            tokens += [type(node).__name__, *(name for name, _ in fields)]
            stack += [value for _, value in fields]
        elif isinstance(node, list):
            items = [item for item in node if not _is_docstring(item)]
            tokens.append(f"[{len(items)}]")
            stack += items
        else:
            tokens.append(repr(node))
    return hashlib.sha256(" ".join(tokens).encode()).hexdigest()


def _is_logger_method(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "logger"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

#!/usr/bin/env python3
"""Lists everything that programs may rely on: the Rust API, the Python API, the flags and the variables.

The listing is docs/public-api.txt, whose lines are kept for good: losing a line of a release's listing, in
tests/release_*/, is an error even when the listing is rewritten, unless superseded.txt beside it has the line and
says why. The C API is the drop-in's header, which its own test compares.
Run with Rust 1.90, since each rustdoc words a few signatures in its own way.
"""

from __future__ import annotations

import argparse
import ast
import difflib
import html
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LISTING = ROOT / "docs" / "public-api.txt"
RELEASES = [ROOT / "tests" / "release_0_1", ROOT / "tests" / "release_0_2"]
# Private classes, whose methods are listed under the public ones that have them.
MIXINS = ("Collectives", "WholeTable")


def output(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def plain(markup: str) -> str:
    spaced = re.sub(r"<div|<summary.*?</summary>", lambda tag: " <div" if tag[0] == "<div" else "", markup)
    words = " ".join(html.unescape(re.sub(r"<[^>]*>", "", spaced)).split())
    return words.replace("( ", "(").replace(", )", ")").rstrip(",")


def pages(folder: Path) -> dict[str, Path]:
    links = re.findall(r'<li><a href="([^"#]+)">([^<]+)</a></li>', (folder / "all.html").read_text())
    return {name: folder / link for link, name in links}


def rust() -> Iterator[str]:
    packages = ["--package", "nccl-stub", "--package", "nccl-stub-loader"]
    output("cargo", "doc", "--quiet", "--no-deps", "--lib", "--features", "cuda,pyo3", *packages)
    target = json.loads(output("cargo", "metadata", "--no-deps", "--format-version", "1"))["target_directory"]
    folder = Path(target, "doc", "nccl_stub")
    loader = pages(folder.with_name("nccl_stub_loader"))
    # Rustdoc rewords what it inlines from another crate, so the loader's types are read from its own pages.
    inlined = {f"stub::{name.rpartition('::')[2]}": path for name, path in loader.items()}
    items = {name: inlined.get(name, path) for name, path in pages(folder).items()}
    items |= {f"nccl_stub_loader::{name}": path for name, path in loader.items()}
    for name, path in items.items():
        # What follows comes from other crates' blanket implementations.
        page = path.read_text().split('<h2 id="blanket-implementations"')[0]
        # So do the methods that are reached through `Deref`, or they are listed under their own type.
        page = re.sub(r'<h2 id="deref-methods.*?(?=<h2 )', "", page, flags=re.DOTALL)
        for markup in re.findall(r'class="(?:rust item-decl|code-header)">(.*?)</(?:pre|h3|h4)>', page, re.DOTALL):
            # A trait's methods follow from its `impl` line, and these two traits are not stable.
            if re.match(r"pub |impl|#", line := plain(markup)) and not re.search("Freeze|StructuralPartialEq", line):
                yield f"rust {name}: {line}"
    for markup in re.findall(r"<code>(pub use .*?)</code>", (folder / "index.html").read_text()):
        yield f"rust {plain(markup)}"


def definitions(scope: str, body: list[ast.stmt], classes: dict[str, ast.ClassDef]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            bases = [ast.unparse(base) for base in node.bases]
            inherited = [member for base in bases if base in classes for member in classes[base].body]
            yield f"python {scope}.{node.name}({', '.join(base for base in bases if base not in MIXINS)})"
            yield from definitions(f"{scope}.{node.name}", inherited + node.body, classes)
        elif isinstance(node, ast.FunctionDef) and not re.fullmatch(r"_(?!_).*", node.name):
            # Constructors that take the extension's objects, or private arguments, are for the package itself.
            if not re.search(r"\b_[a-z]", arguments := ast.unparse(node.args)):
                yield f"python {scope}.{node.name}({arguments}) -> {ast.unparse(node.returns or ast.Constant(None))}"
        elif isinstance(node, ast.AnnAssign) and not (name := ast.unparse(node.target)).startswith("_"):
            yield f"python {scope}.{name}: {ast.unparse(node.annotation)}"


def python() -> Iterator[str]:
    package = ROOT / "python" / "nccl_stub"
    paths = {path.parent.name: path for path in package.glob("*/__init__.py")}
    paths |= {path.stem: path for path in package.glob("*.py")}
    modules = {name: ast.parse(path.read_text()).body for name, path in paths.items()}
    inner = [node for name, body in modules.items() if name.startswith("_") for node in body]
    classes = {node.name: node for node in inner if isinstance(node, ast.ClassDef)}
    # A class that only the extension defines is described by its stub.
    stubs = ast.parse((package / "_native.pyi").read_text()).body
    inner += [node for node in stubs if isinstance(node, ast.ClassDef) and node.name not in classes]
    listed = next(n.value for n in modules["__init__"] if isinstance(n, ast.Assign) and "__all__" in ast.unparse(n))
    exported = ast.literal_eval(listed)
    yield from (f"python nccl_stub.{name}" for name in exported)
    yield from definitions("nccl_stub", [node for node in inner if getattr(node, "name", "") in exported], classes)
    for name in (name for name in modules if not name.startswith("_")):
        functions: list[ast.stmt] = [node for node in modules[name] if isinstance(node, ast.FunctionDef)]
        yield from definitions(f"nccl_stub.{name}", functions, classes)


def flags(command: str) -> Iterator[str]:
    for subcommand in ("doctor", "run", "bench"):
        for flag in re.findall(
            r"^ +((?:-\w, )?--?[\w-]+(?: <\w+>)?)", output(command, subcommand, "--help"), re.MULTILINE
        ):
            yield f"command {subcommand} {flag}"


def variables() -> Iterator[str]:
    known = (ROOT / "src" / "config" / "variables.rs").read_text()
    return (f"variable {name}" for name in re.findall(r'^    "(NCCL_STUB_\w+)",$', known, re.MULTILINE))


def lost_since(release: Path, lines: list[str]) -> set[str]:
    """The lines of a release's listing that are gone from `lines`, and that its superseded.txt does not explain."""
    released = (release / "public-api.txt").read_text().splitlines()
    superseded = (release / "superseded.txt").read_text().splitlines()
    return set(released).difference(lines, superseded)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", help="the path of a built nccl-stub")
    parser.add_argument("--check", action="store_true", help="show how the listing differs, and do not rewrite it")
    arguments = parser.parse_args()
    lines = sorted({*rust(), *python(), *flags(arguments.command), *variables()})
    lost = sorted({line for release in RELEASES for line in lost_since(release, lines)})
    if not arguments.check:
        LISTING.write_text("\n".join(lines) + "\n")
    changes = list(difflib.unified_diff(LISTING.read_text().splitlines(), lines, str(LISTING), "now", n=0, lineterm=""))
    print(*changes or ["The public API is as listed."], sep="\n")
    for line in lost:
        print(f"Released, and now lost: {line}")
    return 1 if changes or lost else 0


if __name__ == "__main__":
    sys.exit(main())

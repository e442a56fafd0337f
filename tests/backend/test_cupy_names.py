"""Each CuPy name in the package's source exists in the real CuPy, which imports without a GPU."""

import ast
import pkgutil
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest

import sklearn_blr

XP = "array_api_compat.cupy"


@pytest.fixture(scope="module")
def cupy():
    with warnings.catch_warnings(action="ignore"):  # It may warn that it finds no CUDA.
        return pytest.importorskip("cupy")


def dotted(node):
    """The full name of an attribute of CuPy or of an array's namespace, else None."""
    match node:
        case ast.Name("cupy" | "cupyx" as name):
            return name
        case ast.Name("xp") | ast.Attribute(attr="xp" | "_xp"):
            return XP
        case ast.Call(ast.Name("namespace") | ast.Attribute(attr="array_namespace")):
            return XP
        case ast.Attribute(value, name) if owner := dotted(value):
            return f"{owner}.{name}"
    return None


def names_in(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(ast.Name("_special"), [ast.Constant(name)], keywords):
                if all(ast.literal_eval(keyword.value) for keyword in keywords):  # in_cupy
                    yield f"cupyx.scipy.special.{name}"
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases if alias.name.startswith("cupy"))
            case ast.ImportFrom(str(module), aliases) if module.startswith("cupy"):
                yield from (f"{module}.{alias.name}" for alias in aliases)
            case _ if name := dotted(node):
                yield name


def is_in_the_source(name):
    """Some of CuPy's modules cannot be imported without CUDA's libraries."""
    if not name.startswith(("cupyx.cusparse.", "cupyx.scipy.linalg.")):
        return False
    _, *modules, last = name.split(".")
    path = Path(find_spec("cupyx").origin).parent.joinpath(*modules)
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    return f"def {last}(" in source or f"import {last} " in source


def exists(name):
    try:
        with warnings.catch_warnings(action="ignore"):
            pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return is_in_the_source(name)
    return True


def test_every_name_exists(cupy):
    files = Path(sklearn_blr.__file__).parent.rglob("*.py")
    names = {name for file in files for name in names_in(file.read_text(encoding="utf-8"))}
    assert {"cupy.fuse", "cupyx.scipy.special.ndtr", f"{XP}.linalg.cholesky"} <= names
    assert sorted(name for name in names if not exists(name)) == []


@pytest.mark.parametrize(
    "source",
    [
        "cupy.random.no_such_name(0)",
        "from cupyx.scipy import no_such_name",
        "from cupyx.cusparse import no_such_name",
        "_special('stdtr')",
        "xp.linalg.no_such_name",
        "rows.device.xp.no_such_name",
        "namespace(x).no_such_name(x)",
    ],
)
def test_a_missing_name_is_found(cupy, source):
    assert not all(map(exists, names_in(source)))


def test_the_attributes_of_its_objects(cupy):
    """The source does not show their owners' types."""
    assert all(hasattr(cupy.ndarray, name) for name in ("get", "clip", "mT", "strides", "device"))
    assert all(hasattr(cupy.cuda.Device, name) for name in ("id", "mem_info", "__enter__"))
    assert hasattr(cupy.get_default_memory_pool(), "free_bytes")
    assert exists("cupyx.scipy.sparse.csr_matrix.get")

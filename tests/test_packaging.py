"""The scripts' inline metadata, requirements.txt and pyproject.toml agree with each other and with the code."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from helpers import ALL, ROOT, parametrize_scripts
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def read_requirements(python_version=PYTHON_VERSION):
    """The lines of requirements.txt that apply to python_version."""
    lines = [line.partition("#")[0].strip() for line in (ROOT / "requirements.txt").read_text().splitlines()]
    requirements = [Requirement(line) for line in lines if line]
    environment = {"python_version": python_version}
    return [item for item in requirements if item.marker is None or item.marker.evaluate(environment)]


def read_script_metadata(script):
    block = Path(script.__file__).read_text("utf-8").partition("# /// script\n")[2].partition("# ///\n")[0]
    return tomllib.loads("\n".join(line.removeprefix("#") for line in block.splitlines()))


def read_dependencies(script):
    return [Requirement(line) for line in read_script_metadata(script)["dependencies"]]


def find_third_party_imports(script):
    modules = set()
    for node in ast.walk(ast.parse(Path(script.__file__).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"raa_utils"}


@parametrize_scripts(ALL)
def test_script_dependencies_have_the_bounds_of_requirements_txt(script):
    requirements = {requirement.name: requirement for requirement in read_requirements()}
    for dependency in read_dependencies(script):
        assert dependency.specifier == requirements[dependency.name].specifier, dependency.name
        assert dependency.extras <= requirements[dependency.name].extras, dependency.name


def test_every_requirement_is_a_dependency_of_some_script():
    dependencies = {dependency.name for script in ALL for dependency in read_dependencies(script)}
    assert dependencies == {requirement.name for requirement in read_requirements()}


def test_script_dependencies_provide_every_import():
    distributions = packages_distributions()
    for script in ALL:
        dependencies = {dependency.name for dependency in read_dependencies(script)}
        for module in find_third_party_imports(script):
            providers = {canonicalize_name(name) for name in [module, *distributions[module]]}
            assert providers & dependencies, f"{script.__name__} imports {module}"


@parametrize_scripts(ALL)
def test_script_has_the_python_upper_bound_only_if_it_needs_ale_py(script):
    needs_ale_py = "ale-py" in {dependency.name for dependency in read_dependencies(script)}
    expected = PYPROJECT["project"]["requires-python"] if needs_ale_py else f">={PYTHON_VERSION}"
    assert SpecifierSet(read_script_metadata(script)["requires-python"]) == SpecifierSet(expected)


@pytest.mark.parametrize("python_version", [PYTHON_VERSION, "3.15", "3.16"])
def test_requirements_txt_is_satisfiable_only_on_a_supported_python(python_version):
    is_supported = python_version in SpecifierSet(PYPROJECT["project"]["requires-python"])
    is_satisfiable = not any("has.no.wheel" in str(item.specifier) for item in read_requirements(python_version))
    assert is_supported == is_satisfiable == (python_version == PYTHON_VERSION)


def test_requirements_txt_has_no_arbitrary_equality_that_uv_cannot_parse():
    operators = {specifier.operator for item in read_requirements("3.15") for specifier in item.specifier}
    assert "===" not in operators

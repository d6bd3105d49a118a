import tomllib

from conftest import ROOT


def test_a_wheel_has_every_package():
    """An editable install finds a package that is not listed, so no other test would miss it."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "dcgl").rglob("*.py")}
    assert packages <= set(listed)

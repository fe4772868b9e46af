"""Maps the data folder ``zoo/`` to the package ``bnnadv_zoo``; the rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["bnnadv", "bnnadv.*"]), "bnnadv_zoo"],
    package_dir={"bnnadv": "bnnadv", "bnnadv_zoo": "zoo"},
    package_data={
        "bnnadv": ["py.typed", "report/*.jinja"],
        "bnnadv_zoo": ["*.safetensors", "*.json", "*.npz", "*.md"],
    },
)

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="stillhouse",
    version="0.1.0",
    description="Distil a transformer into a family of small, fast, stock Hugging Face models.",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["pipeline", "stages", "stages.*"]), "pipeline.examples"],
    package_data={"pipeline.examples": ["*.yaml"], "stages.report": ["*.jinja"]},
    entry_points={"console_scripts": ["stillhouse = pipeline.cli:main"]},
    install_requires=[
        "huggingface-hub>=1.0",
        "jinja2>=3.1",
        "luigi>=3.6,<4",
        "matplotlib>=3.9",
        "numpy>=2.0",
        "onnx>=1.18",
        "onnxruntime>=1.23",
        "pydantic>=2.10,<3",
        "pyyaml>=6",
        "safetensors>=0.5",
        "tensorboard>=2.18",
        "tokenizers>=0.22,<1",
        "torch>=2.11",
        "tqdm>=4.66",
        "transformers>=5.17,<6",
    ],
    extras_require={
        "demo": ["simple-icd-10-cm>=1.5,<2"],
        "bench": ["silverspoon-kd>=0.1", "textbrewer>=0.2.1"],
        "dev": [
            "hypothesis",
            "mypy",
            "psutil",
            "pytest",
            "ruff",
            "types-PyYAML",
            "types-tqdm",
            "webdataset>=1.0",
        ],
    },
)

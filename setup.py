"""Maps the top-level folders into the one import package `unitprune`."""

import pathlib

import setuptools

FOLDERS = {
    "unitprune": "pruning",
    "unitprune.data": "data",
    "unitprune.models": "models",
    "unitprune.gin_configs": "gin_configs",
}
EXPORT = ["ai-edge-litert", "onnxruntime", "tf2onnx"]

setuptools.setup(
    name="unitprune",
    version="0.1.0",
    description="Unit (structured) pruning for Keras 3",
    long_description=pathlib.Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"unitprune.{name}" for name in setuptools.find_packages("pruning")),
    ],
    package_data={"unitprune": ["py.typed"], "unitprune.gin_configs": ["*.gin"]},
    install_requires=[
        "absl-py>=2.1",
        "filelock>=3.16",
        "gin-config>=0.5",
        "gymnasium>=1.0",
        "importlib_resources",  # TFDS imports it without declaring it.
        "keras>=3.15,<3.17",
        "matplotlib>=3.8",
        "numpy>=1.26",
        "pillow>=10.3",
        "pydantic>=2.7",
        "pyyaml>=6.0.1",
        "regex>=2024.4.16",
        "scikit-learn>=1.4",
        "simpleeval>=1.0",
        "scipy>=1.11",
        "tabulate>=0.9",
        "tensorboard",  # `tf.summary` imports it without declaring it.
        "tensorflow>=2.22",
        "tensorflow-datasets>=4.9.10",
        "threadpoolctl>=3.5",
        "tqdm>=4.66",
    ],
    extras_require={
        "cub200": ["opencv-python-headless"],  # TFDS reads its masks with OpenCV.
        "export": EXPORT,
        # keras-hub 0.32 cannot be imported on Keras 3.16.
        "hub": ["keras<3.16", "keras-hub>=0.32", "safetensors"],
        "rl": ["stable-baselines3>=2.4"],
        "dev": [
            *EXPORT,
            "build",
            "hypothesis",
            "import-linter",
            "jax",
            "mypy",
            "pandas",
            "pytest",
            "pytest-xdist",
            "ruff",
            "types-PyYAML",
            "types-regex",
        ],
    },
    entry_points={"console_scripts": ["unitprune = unitprune.cli.main:main"]},
)

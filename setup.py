"""Maps the top-level folders into the one import package `unitprune`."""

import pathlib

import setuptools

FOLDERS = {
    "unitprune": "pruning",
    "unitprune.data": "data",
    "unitprune.models": "models",
    "unitprune.gin_configs": "gin_configs",
}
DASK = ["distributed>=2025.1"]
EXPORT = ["ai-edge-litert>=2.2", "onnxruntime>=1.23", "tf2onnx>=1.17"]
# It has only dated development releases, and only for Linux on x86.
MICRO = [
    "ai-edge-litert>=2.2",
    "tflite-micro>=0.dev20261023182759; "
    "sys_platform == 'linux' and platform_machine == 'x86_64'",
]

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
        *(
            f"{package}.{name}"
            for package, folder in FOLDERS.items()
            for name in setuptools.find_packages(folder)
        ),
    ],
    package_data={"unitprune": ["py.typed"], "unitprune.gin_configs": ["*.gin"]},
    # `make test-lowest` installs each "name>=version" in this file at that version.
    install_requires=[
        "absl-py>=2.1",
        "cloudpickle>=3.0",
        "filelock>=3.16",
        "gin-config>=0.5",
        "gymnasium>=1.0",
        "h5py>=3.11",
        "importlib_resources>=6.4",  # TFDS imports it without declaring it.
        "keras>=3.15,<3.17",
        "matplotlib>=3.10",
        "numpy>=2.0.2",
        "pillow>=11.3",  # The first whose wheels read AVIF.
        "protobuf>=6.33.6",  # What TensorBoard needs, though it declares less.
        "pydantic>=2.7",
        "pyyaml>=6.0.1",
        "regex>=2024.4.16",
        "scikit-learn>=1.5",
        "scipy>=1.17",  # For `inv(assume_a=)`.
        "simpleeval>=1.0",
        "tabulate>=0.9",
        "tensorboard>=2.22",  # `tf.summary` imports it without declaring it.
        "tensorflow>=2.22",
        "tensorflow-datasets>=4.9.10",
        "threadpoolctl>=3.5",
        "tqdm>=4.66",
        "xxhash>=3.4",
    ],
    extras_require={
        "cub200": ["opencv-python-headless>=4.10.0.84"],  # TFDS reads masks with it.
        "dask": DASK,
        "export": EXPORT,
        "hub": [
            "keras<3.16",  # keras-hub 0.32 cannot be imported on Keras 3.16.
            "keras-hub>=0.32",
            "safetensors>=0.5",
            "tokenizers>=0.22,<1",  # Its byte-pair tokenizers fail with 1.0.
        ],
        "micro": MICRO,
        "rl": ["stable-baselines3>=2.5"],
        "dev": [
            *DASK,
            *EXPORT,
            *MICRO,
            "black>=26.1",  # griffe2md wraps long signatures with it.
            "build>=1.2.1",
            "griffe2md==1.5.1",  # Another version may lay docs/api.md out otherwise.
            "hypothesis>=6.140",
            "import-linter>=2.18",
            "jax>=0.10.2",
            "markdown-it-py>=4.0",
            "mypy>=2.5",
            "pandas>=2.2.2",
            "pytest>=9.0",
            "pytest-xdist>=3.8",
            "ruff>=0.17.8",
            "types-PyYAML>=6.0.12.20240311",
            "types-regex>=2024.4.16.20240423",
        ],
    },
    entry_points={"console_scripts": ["unitprune = unitprune.cli.main:main"]},
)

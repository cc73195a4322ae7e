"""Image datasets, as `tf.data` pipelines of `(float32 image, label)` batches."""

from unitprune.data.catalog import UnknownDatasetError
from unitprune.data.datasets import DatasetInfo, Datasets, get_datasets
from unitprune.data.split import get_partition
from unitprune.utils import lazy

__all__ = [
    "DatasetInfo",
    "Datasets",
    "UnknownDatasetError",
    "get_datasets",
    "get_partition",
]
__getattr__ = lazy.attributes(__name__)

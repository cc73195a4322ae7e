"""What every dataset promises, on mocked TFDS data."""

import tempfile
from unittest import mock

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from unitprune import data
from unitprune.data import scaling

SMALL = {"batch_size": 4, "val_size": 15, "eval_size": 12, "shuffle_size": 1}


def first(dataset):
    return next(iter(dataset))


class MockedTest(tf.test.TestCase):
    __test__ = False
    examples = 28

    def setUp(self):
        super().setUp()
        empty = self.enterContext(tempfile.TemporaryDirectory())
        self.enterContext(tfds.testing.mock_data(self.examples, data_dir=empty))

    def assert_batch(self, batch, shape):
        images, labels = batch
        self.assertEqual((images.dtype, images.shape), (tf.float32, shape))
        self.assertEqual(labels.shape, shape[:1])

    def assert_sizes(self, dataset, sizes):
        batches = iter(dataset)
        for size in sizes:
            self.assert_batch(next(batches), [size, 224, 224, 3])
        with self.assertRaises(StopIteration):
            next(batches)


class NamesTest(MockedTest):
    __test__ = True

    def test_known_names_construct(self):
        for name in ("cifar10", "imagenet"):
            self.assertLen(tuple(data.get_datasets(name, shuffle_size=1)), 5)

    def test_unknown_names_raise(self):
        for name in ("cifar", "shvc"):
            for kind in (AssertionError, ValueError):
                with self.assertRaisesRegex(kind, "Choose from: cifar10, imagenet"):
                    data.get_datasets(name)


class Cifar10Test(MockedTest):
    __test__ = True
    examples = 2000

    def test_defaults(self):
        train, test, *subsets = data.get_datasets(shuffle_size=1)

        for dataset in (train, test):
            self.assert_batch(first(dataset), [32, 32, 32, 3])
            self.assertAllInRange(first(dataset)[0], -1, 1)
        for subset in subsets:
            (batch,) = subset
            self.assert_batch(batch, [1000, 32, 32, 3])
            self.assertAllInRange(batch[0], -1, 1)
        self.assertNotAllClose(first(subsets[0])[0], first(subsets[2])[0])


class PhotoDatasetsTest(MockedTest):
    __test__ = True

    def test_imagenet_chunks(self):
        train, test, val, subset_test, _ = data.get_datasets(
            "imagenet", chunk_size=5, **SMALL
        )

        self.assert_batch(first(train), [4, 224, 224, 3])
        self.assert_batch(first(test), [4, 224, 224, 3])
        self.assert_sizes(val, [5, 5, 5])
        self.assert_sizes(subset_test, [5, 5, 2])

    def test_imagenet_vgg_calls_the_hook(self):
        with mock.patch.object(scaling, "vgg_hook", side_effect=lambda x: x) as hook:
            batch = first(data.get_datasets("imagenet_vgg", **SMALL)[0])

        self.assert_batch(batch, [4, 224, 224, 3])
        self.assertAllInRange(batch[0], 0, 1)
        hook.assert_called()

    def test_cub200(self):
        self.assert_batch(
            first(data.get_datasets("cub200", **SMALL)[0]), [4, 224, 224, 3]
        )


class PartitionTest(tf.test.TestCase):
    def test_counts_up_from_the_start_until_the_data_ends(self):
        for start, count in ((0, 3), (3, 3), (1, 5), (15, 17)):
            part = data.get_partition(tf.data.Dataset.range(20), start, count)
            self.assertAllEqual(list(part), np.arange(start, min(start + count, 20)))


if __name__ == "__main__":
    tf.test.main()

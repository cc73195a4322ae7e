"""Trains a MobileNet transfer model: python transfer.py PHOTOS model.keras [WEIGHTS]

PHOTOS has a folder for each class. Without a file of WEIGHTS, Keras downloads them.
"""

import sys

import keras

SIZE = 128
photos, output, weights, *_ = *sys.argv[1:], "imagenet"
data = keras.utils.image_dataset_from_directory(photos, image_size=(SIZE, SIZE), seed=0)

base = keras.applications.MobileNetV2(
    (SIZE, SIZE, 3), include_top=False, weights=weights
)
base.trainable = False
inputs = keras.Input((SIZE, SIZE, 3))
x = keras.layers.RandomFlip("horizontal")(inputs)
x = keras.layers.Rescaling(1 / 127.5, offset=-1)(x)
x = keras.layers.GlobalAveragePooling2D()(base(x, training=False))
model = keras.Model(inputs, keras.layers.Dense(len(data.class_names), "softmax")(x))

model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
model.fit(data, epochs=3, verbose=2)
model.save(output)

"""Trains a MobileNet transfer model: python transfer.py PHOTOS model.keras

PHOTOS has a folder for each class. This needs `pip install '.[hub]'`.
"""

import sys

import keras
import keras_hub

SIZE = 128
photos, output = sys.argv[1:]
data = keras.utils.image_dataset_from_directory(photos, image_size=(SIZE, SIZE), seed=0)

base = keras_hub.models.Backbone.from_preset(
    "hf://timm/mobilenetv3_small_100.lamb_in1k"
)
base.trainable = False
inputs = keras.Input((SIZE, SIZE, 3))
x = keras.layers.RandomFlip("horizontal")(inputs)
x = keras.layers.Rescaling(1 / 58, offset=-2)(x)
x = keras.layers.GlobalAveragePooling2D()(base(x, training=False))
model = keras.Model(inputs, keras.layers.Dense(len(data.class_names), "softmax")(x))

model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
model.fit(data, epochs=3, verbose=2)
model.save(output)

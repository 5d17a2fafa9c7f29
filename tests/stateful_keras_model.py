"""A Keras model with each kind of state."""

import keras
import tensorflow as tf

from rollflow.policies.tf2 import KerasModel


class Layers(KerasModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        layers = keras.layers
        self.first = layers.SpectralNormalization(layers.Dense(4))
        self.norm, self.drop = layers.BatchNormalization(momentum=0.9), layers.Dropout(0.5)
        self.pretrained = layers.BatchNormalization(trainable=False)
        self.head = layers.Dense(
            self.num_outputs, kernel_constraint="non_neg", kernel_regularizer="l2"
        )
        self.value = layers.Dense(1)
        self.half = self.add_weight((4,), "uniform", "bfloat16", trainable=False, autocast=False)
        self.projection = tf.random.normal((4, 4))
        self.settings = {"temperature": 1.0}

    def forward(self, batch):
        x = self.pretrained(self.drop(self.norm(self.first(batch["obs_flat"]))))
        x += tf.cast(self.half, tf.float32)
        self.hidden = x @ self.projection / self.settings["temperature"]
        return self.head(self.hidden), []

    def value_function(self):
        return self.value(self.hidden)[:, 0]

    def change(self):
        self.settings["temperature"] = 5.0

"""What `beam_tfrecord.tfdata` is made of. Only this package and `tfxio` import TensorFlow."""

"""What has to be written once for each of Keras's backends."""

"""From a model to an exported folder. No device is opened."""

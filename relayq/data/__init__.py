"""Datasets as people have them, turned into checked batches of the model's own shapes."""

from relayq.data.batching import MAX_BATCHES, batches
from relayq.data.images import ImageReader, Images, Preprocessing
from relayq.data.inputs import Batch
from relayq.data.sources import open_dataset

__all__ = ["MAX_BATCHES", "Batch", "ImageReader", "Images", "Preprocessing", "batches", "open_dataset"]

"""MNIST as class folders:  python -m benchmarks.mnist_folders IMAGES.gz LABELS.gz FOLDER"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

if __name__ == "__main__":
    images_file, labels_file, folder = map(Path, sys.argv[1:])
    images = np.frombuffer(gzip.decompress(images_file.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)
    labels = np.frombuffer(gzip.decompress(labels_file.read_bytes()), np.uint8, offset=8)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{number}.png")

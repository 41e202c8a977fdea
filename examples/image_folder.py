"""Fine-tunes a pretrained image model on a folder that holds one folder of images for each class.

onward train examples/image_folder.py:ImageFolder task.folder=flowers dir=runs/flowers
onward predict runs/flowers new_photos --out predictions.csv
onward export runs/flowers --out flower_model      # which transformers opens
"""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from PIL import Image, ImageEnhance, ImageOps
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

import onward

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def images_in(folder):
    """Sorted, since the order in which a folder is listed differs between machines."""
    return sorted(p for p in folder.rglob("[!.]*") if p.suffix.lower() in SUFFIXES)


def read(path):
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise onward.OnwardError(f"{path} cannot be read as an image ({error}). Replace it.") from None


def augment(image):
    """Crop, flip and brighten at random. Onward seeds `random` for each batch, so a resume draws the same."""
    width, height = (side * random.uniform(0.75, 1) for side in image.size)
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    image = image.resize(image.size, box=(left, top, left + width, top + height))
    image = ImageOps.mirror(image) if random.random() < 0.5 else image
    return ImageEnhance.Brightness(image).enhance(random.uniform(0.8, 1.2))


@dataclass
class ImageFolder(onward.Task):
    folder: Path
    pretrained: str = "facebook/dinov2-small"
    """A model on the Hugging Face Hub, or a folder. Its own image processor sizes the images."""
    held_out: float = 0.2
    """The share of each class that is kept for validation."""

    defaults: ClassVar = {
        "epochs": 3,
        "batch_size": 16,
        "optimizer": {"lr": 1e-5, "clip": 1.0, "groups": [{"match": "classifier.*", "lr_scale": 100}]},
        "schedule": {"name": "cosine", "warmup": "10%"},
        "eval": {"best": "accuracy"},
    }
    is_reopened = False

    def classes(self):
        if self.is_reopened:
            return sorted(self.config.label2id, key=self.config.label2id.get)
        names = sorted(p.name for p in self.folder.glob("[!.]*") if p.is_dir() and images_in(p))
        if len(names) < 2:
            raise onward.OnwardError(f"{self.folder} needs a folder of images for each class.")
        return names

    def data(self, split):
        if split == "test":
            return None
        examples = []
        for label, name in enumerate(self.classes()):
            paths = images_in(self.folder / name)
            random.Random(name).shuffle(paths)  # not by the run's seed, so that all seeds hold out the same
            cut = round(len(paths) * self.held_out)
            part = paths[cut:] if split == "train" else paths[:cut]
            examples += [(path, label, split == "train") for path in part]
        return examples or None

    def collate(self, examples):
        paths, labels, is_training = zip(*examples, strict=True)
        images = [augment(read(path)) if all(is_training) else read(path) for path in paths]
        pixels = self.processor(images, return_tensors="pt")["pixel_values"]
        return {"pixels": pixels, "labels": torch.tensor(labels), "files": list(map(str, paths))}

    def model(self):
        if self.is_reopened:
            return AutoModelForImageClassification.from_config(self.config)
        classes = self.classes()
        model = AutoModelForImageClassification.from_pretrained(
            self.pretrained,
            id2label=dict(enumerate(classes)),
            label2id={name: label for label, name in enumerate(classes)},
            ignore_mismatched_sizes=True,  # a new head takes the place of ImageNet's
            dtype=torch.float32,
        )
        self.config, self.processor = model.config, AutoImageProcessor.from_pretrained(self.pretrained)
        return model

    def initialize(self, model, batch):
        for parameter in model.classifier.parameters():
            parameter.zero_()  # or the gradients of a random head would disturb the pretrained layers

    def loss(self, model, batch):
        logits, labels = model(batch["pixels"]).logits, batch["labels"]
        return onward.Loss(
            {"loss": cross_entropy(logits, labels, reduction="sum")},
            log={"accuracy": (logits.argmax(dim=1) == labels).float().mean()},
        )

    def inputs(self, path):
        return [(file, 0, False) for file in (images_in(path) if path.is_dir() else [path])]

    def predict(self, model, batch):
        probability, labels = model(batch["pixels"]).logits.float().softmax(dim=1).max(dim=1)
        names = [self.config.id2label[label] for label in labels.tolist()]
        return {"file": batch["files"], "label": names, "probability": probability}

    def export(self, folder):
        self.config.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def reopen(self, folder):
        """Read what export() wrote, so that predicting needs neither the training images nor the Hub."""
        self.is_reopened = True
        self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)

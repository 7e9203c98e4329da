"""DANN on a timm backbone, written as TLlib's dann.py is. It shares no code with the package.

It computes in fp32 and the default memory format, and DataLoaders decode the JPEGs of every batch.
"""

from itertools import chain, repeat

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

# TLlib's number of worker processes for each DataLoader.
WORKER_COUNT = 2
NORMALISE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class ImageList(Dataset):
    """The images at `paths`, passed through `transform`, with their `labels`."""

    def __init__(self, paths, labels, transform):
        self.paths, self.labels, self.transform = paths, labels, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), self.labels[index]


def make_loader(paths, labels, image_size, batch_size, training):
    """Return a DataLoader of random crops if `training`, and otherwise of centre crops."""
    side = round(image_size * 256 / 224)
    crop = [transforms.CenterCrop(image_size)]
    if training:
        crop = [transforms.RandomResizedCrop(image_size), transforms.RandomHorizontalFlip()]
    steps = [transforms.Resize((side, side)), *crop, transforms.ToTensor(), NORMALISE]
    dataset = ImageList(paths, labels, transforms.Compose(steps))
    return DataLoader(
        dataset, batch_size, shuffle=training, num_workers=WORKER_COUNT, drop_last=training
    )


def load_backbone(directory):
    return timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0)


def make_block(input_count, output_count):
    linear = nn.Linear(input_count, output_count)
    return nn.Sequential(linear, nn.BatchNorm1d(output_count), nn.ReLU())


def iterate_training(directory, class_count, source_loader, target_loader, device):
    """Train the backbone in `directory` without end, and yield each iteration's loss."""
    torch.backends.cudnn.benchmark = True
    backbone = load_backbone(directory).to(device)
    bottleneck, classifier, discriminator = heads = nn.ModuleList(
        [
            make_block(backbone.num_features, 256),
            nn.Linear(256, class_count),
            nn.Sequential(make_block(256, 1024), make_block(1024, 1024), nn.Linear(1024, 1)),
        ]
    ).to(device)
    backbone.train()
    groups = [{"params": backbone.parameters(), "lr": 0.001}, {"params": heads.parameters()}]
    optimiser = torch.optim.SGD(groups, 0.01, momentum=0.9, weight_decay=0.001, nesterov=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda i: (1 + 0.001 * i) ** -0.75)
    batches = zip(*(chain.from_iterable(repeat(x)) for x in (source_loader, target_loader)))
    for iteration, ((source, labels), (target, _)) in enumerate(batches):
        features = bottleneck(backbone(torch.cat([source.to(device), target.to(device)])))
        loss = F.cross_entropy(classifier(features)[: len(source)], labels.to(device))
        ramp = 2 / (1 + torch.e ** (-iteration / 1000)) - 1
        domain_logits = discriminator((1 + ramp) * features.detach() - ramp * features)[:, 0]
        is_source = torch.arange(len(features), device=device) < len(source)
        loss = loss + F.binary_cross_entropy_with_logits(domain_logits, is_source.float())
        loss_value = loss.item()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        scheduler.step()
        yield loss_value


@torch.no_grad()
def compute_features(backbone, loader, device):
    """Return the features [sample, feature] of `backbone` for the images of `loader`."""
    return torch.cat([backbone(images.to(device)).cpu() for images, _ in loader])

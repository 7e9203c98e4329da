"""`make bench-losses`: compare MCC's and CDAN's losses with skada's on random batches."""

import sys

import torch
from skada.deep._adversarial import CDANLoss, CDANModule
from skada.deep.losses import mcc_loss
from torch import nn

from wudabench.data.pools import Batch
from wudabench.methods.cdan import CDAN
from wudabench.methods.mcc import compute_class_confusion
from wudabench.networks.families import Networks
from wudabench.recipes.settings import make_settings

# The shape of the random feature batches.
BATCH_SIZE = 16
FEATURE_SIZE = 12
# The class count of each batch.
CLASS_COUNTS = [2, 10, 31] * 20
# The maximum absolute difference between two losses that agree.
TOLERANCE = 1e-4


def compute_mcc_losses(class_count):
    """Return wudabench's and skada's MCC loss on random logits for `class_count` classes."""
    logits = 4 * torch.randn(BATCH_SIZE, class_count)
    return compute_class_confusion(logits[None], 2.5), mcc_loss(logits, T=2.5)


def compute_cdan_losses(class_count):
    """Return wudabench's and skada's CDAN loss on a random batch with `class_count` classes.

    Three conventions are converted: skada has no entropy weights, sums the two domains' losses
    where wudabench averages them, and gives the target the domain label 1.
    """
    architecture = {"network": "shallow", "widths": [FEATURE_SIZE], "discriminator_width": 0}
    settings = make_settings(architecture | {"batch_size": BATCH_SIZE})
    method = CDAN(Networks(settings, [FEATURE_SIZE], class_count, ["peer"]), by_entropy=False)
    classifier = nn.Linear(FEATURE_SIZE, class_count)
    features = 5 * torch.randn(1, BATCH_SIZE, FEATURE_SIZE)
    labels = torch.randint(class_count, (1, BATCH_SIZE))
    is_source = torch.arange(BATCH_SIZE)[None] < BATCH_SIZE // 2
    batch = Batch(features, labels, labels, is_source)
    logits = classifier(features)
    domain_loss = method.loss(features, logits, batch) - method.source_losses(logits, batch).mean()

    def compute_target_probability(joint_features):
        return 1 - method.discriminator(joint_features[None]).sigmoid().ravel()

    network = nn.Sequential(nn.Identity(), classifier, nn.Softmax(1))
    _, domain_predictions, *_ = CDANModule(network, "0", compute_target_probability)(features[0])
    return 2 * domain_loss, CDANLoss()(*domain_predictions.chunk(2), *features[0].chunk(2))


def main():
    torch.manual_seed(0)
    max_errors = {}
    for name, compute_losses in (("mcc", compute_mcc_losses), ("cdan", compute_cdan_losses)):
        pairs = map(compute_losses, CLASS_COUNTS)
        max_errors[name] = max(abs(actual - expected).item() for actual, expected in pairs)
    for name, error in max_errors.items():
        print(f"{name}: within {error:.1e} of skada's loss over {len(CLASS_COUNTS)} batches")
    return int(max(max_errors.values()) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

"""CDAN+E: conditional adversarial domain adaptation (Long, Cao, Wang and Jordan 2018)."""

import numpy as np
import torch
from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.dann import DANN
from wudabench.methods.losses import compute_entropy_weights
from wudabench.networks.families import Networks
from wudabench.utils.seeding import make_generator


class CDAN(DANN):
    """DANN with a discriminator that is conditioned on the predicted class probabilities.

    Args:
        networks: The factory for the layers.
        weight: Multiplies the setting `adversarial_weight`.
        widest_product: The largest feature count × class count that uses the exact outer product.
        random_width: The width of the randomised map that replaces a larger outer product.
        by_entropy: Give confident predictions more weight in the domain loss (the "+E").
    """

    # [run, feature + class, random_width], or None for the exact outer product.
    projection: Tensor | None

    def __init__(
        self,
        networks: Networks,
        weight: float = 1.0,
        widest_product: int = 4096,
        random_width: int = 1024,
        by_entropy: bool = True,
    ) -> None:
        super().__init__(networks, weight)
        self.by_entropy = by_entropy
        product_width = networks.encoder_width * networks.classes
        is_exact = product_width <= widest_product
        self.discriminator = networks.discriminator(
            "conditional", product_width if is_exact else random_width
        )
        projection = None
        if not is_exact:
            shape = networks.encoder_width + networks.classes, random_width
            generators = (make_generator(key, "projection") for key in networks.keys)
            matrices = [generator.standard_normal(shape) for generator in generators]
            projection = torch.from_numpy(np.stack(matrices)).float()
        self.register_buffer("projection", projection)

    def apply_multilinear_map(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Combine `features` [run, sample, feature] and `probabilities` [run, sample, class]."""
        if self.projection is None:
            return (probabilities[..., None] * features[..., None, :]).flatten(2)
        feature_matrix, class_matrix = self.projection.tensor_split([features.shape[2]], dim=1)
        product = (features @ feature_matrix) * (probabilities @ class_matrix)
        return product / product.shape[2] ** 0.5

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        detached_logits = logits.detach().float()
        joint_features = self.apply_multilinear_map(features, detached_logits.softmax(dim=-1))
        domain_losses = -torch.where(batch.is_source, *self.predict_domain(joint_features))
        if self.by_entropy:
            weights = compute_entropy_weights(detached_logits)
        else:
            weights = torch.ones_like(domain_losses)
        # Normalise within each domain [run, domain, sample], so that both count for half.
        weights = weights.unflatten(1, (2, -1))
        domain_losses = domain_losses.unflatten(1, (2, -1))
        domain_loss = ((weights * domain_losses).sum(dim=2) / weights.sum(dim=2)).mean(dim=1)
        return self.source_losses(logits, batch).mean(dim=1) + domain_loss

"""Swallowtail: train a network on a teacher's soft labels, in both domains.

No sample is discarded and no noise rate is given. For vectors the teacher is a stacked ensemble;
for images it is the network itself (swallowtail_teachers.py).
docs/swallowtail.md explains each component.

Every tensor is an attribute of `Swallowtail`, not of a teacher: saved models store its buffers'
names, and a checkpoint can restore only a module's buffers and plain attributes.
"""

import torch
from torch import Tensor, nn

from wudabench.data.pools import Batch, Pool
from wudabench.methods.base import Method
from wudabench.methods.losses import soft_cross_entropy
from wudabench.methods.swallowtail_teachers import (
    EPOCH_MULTIPLIER,
    EnsembleTeacher,
    PhotographTeacher,
    SelfTrainingTeacher,
    compute_ramp,
    map_runs,
)
from wudabench.networks.families import Networks
from wudabench.preprocessing.symmetry import is_mirror_symmetric
from wudabench.sparse_rows import Inputs


class Swallowtail(Method):
    """Minimises the cross-entropy to a teacher's soft labels on the source and the target.

    Args:
        networks: The network factory. Its input shape determines the teacher.
        relabel_source: Whether the source's soft labels replace its noisy labels.
        target_weight: The weight of the target's loss, once it has ramped up.
        balance: For images, the step size of the logit offsets that match the class prior.
        decay: For images, whether the learning rate decays at the end of training.
        census: For images, whether to estimate the target's class prior or assume the source's.
        photographs: For images, whether to use the teacher and augmentation for photographs
            instead of those for glyphs. By default, a test of mirror symmetry decides.
    """

    # With `EnsembleTeacher`: the soft labels [run, sample in the feature store, class].
    ensemble_soft_labels: Tensor
    # With `SelfTrainingTeacher`: running counts [run, predicted class, noisy label].
    confusion: Tensor
    # Added to that teacher's logits, to keep every class in use [run, domain, class].
    offsets: Tensor
    # Its estimate of the target's class prior [run, 1, class], or zeros before the first one.
    target_mix: Tensor

    def __init__(
        self,
        networks: Networks,
        relabel_source: bool = True,
        target_weight: float = 1.0,
        balance: float = 2.0,
        decay: bool = True,
        census: bool = True,
        photographs: bool | None = None,
    ) -> None:
        super().__init__(networks)
        self.network = nn.Sequential(networks.trunk(), networks.head("F1"))
        self.relabel_source = relabel_source
        self.target_weight = target_weight
        self.photographs = photographs
        self.image_teacher_args = (balance, decay, census)
        self.class_count = networks.classes
        self.teacher: EnsembleTeacher | SelfTrainingTeacher
        if len(networks.input_shape) == 1:
            self.teacher = EnsembleTeacher()
        else:
            self.teacher = SelfTrainingTeacher(*self.image_teacher_args)
            self.teacher.register_buffers(self)
            self.epochs = round(EPOCH_MULTIPLIER * self.epochs)

    @property
    def has_ensemble_teacher(self) -> bool:
        """Whether the teacher is the ensemble, whose soft labels are then in `guidance`."""
        return isinstance(self.teacher, EnsembleTeacher)

    @property
    def assumes_source_prior(self) -> bool:
        """Whether an image teacher made no estimate of the target's class prior."""
        return not self.has_ensemble_teacher and not self.target_mix.any()

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if not self.has_ensemble_teacher:
            self._select_image_teacher()
        self.teacher.prepare_training(self)

    def _select_image_teacher(self) -> None:
        """Change to `PhotographTeacher`, unless the images have a handedness, as writing does."""
        if self.photographs is False:
            return
        # A fine-tuned backbone is one for photographs, and its task chooses the augmentation.
        flips = not self.settings.finetune and self._has_symmetric_images()
        if flips or self.photographs or self.settings.finetune:
            self.teacher = PhotographTeacher(*self.image_teacher_args)
            self.teacher.adapt_augmentation(self, flips)

    def _has_symmetric_images(self) -> bool:
        outcomes = set(map_runs(self, is_mirror_symmetric))
        if len(outcomes) > 1:
            # A sweep then trains each half of the cohort separately.
            raise ValueError("the runs of this cohort need different teachers; set cohort_size=1")
        return outcomes.pop()

    def draw_epoch(self) -> list[Tensor]:
        half_size = self.settings.batch_size // 2
        source = self.draw(self.data.source, half_size, "source")
        target = self.draw(self.data.target, half_size, "target")
        return self.teacher.start_epoch(self, source, target)

    def update(self, *batches: Batch) -> None:
        logits = torch.cat([self.network(batch.inputs) for batch in batches], dim=1)
        source_logits, target_logits = logits.chunk(2, dim=1)
        labels = batches[0].labels[:, : source_logits.shape[1], None]
        one_hot_labels = (labels == torch.arange(self.class_count, device=self.device)).float()
        with torch.no_grad():
            source_soft_labels, target_soft_labels = self.teacher.compute_soft_labels(
                self, batches, source_logits, one_hot_labels
            )
        if not self.relabel_source:
            source_soft_labels = one_hot_labels
        self.record_selection(batches[0], (source_soft_labels * one_hot_labels).sum(dim=-1))

        source_loss = soft_cross_entropy(source_logits, source_soft_labels).mean(dim=1)
        target_loss = soft_cross_entropy(target_logits, target_soft_labels).mean(dim=1)
        ramp = compute_ramp(self.progress, self.teacher.target_ramp_start)
        self.descend(source_loss + self.target_weight * ramp * target_loss)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"F1": self.network(inputs)}

    def update_bn_statistics(self, pool: Pool) -> None:
        super().update_bn_statistics(self.teacher.select_bn_pool(self, pool))

    def end_epoch(self) -> None:
        self.teacher.end_epoch(self)

"""Reference implementations: each method as a plain single-run PyTorch loop.

They follow docs/protocol.md and share no code with the package. The tests compare the package's
methods with them step by step, and `make bench` uses them as the speed baseline.

Throughout, `settings` holds a run's resolved settings, `input_shape` is the shape of one sample,
and a batch is a tuple of inputs [batch, ...], labels [batch] and an `is_source` mask [batch].
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


class ChannelsLastFlatten(nn.Module):
    """Maps [batch, channel, height, width] to [batch, height × width × channel]."""

    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def make_trunk(settings, input_shape):
    """Return the shared feature extractor, which is the identity for feature vectors."""
    if settings.network != "convolutional":
        return nn.Sequential()
    channels1, channels2, channels3, width, _ = settings.widths

    def make_convolution(in_channels, out_channels):
        size = settings.kernel_size
        return nn.Conv2d(in_channels, out_channels, size, padding=size // 2)

    body = nn.Sequential(
        make_convolution(input_shape[0], channels1),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        make_convolution(channels1, channels2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        make_convolution(channels2, channels3),
        nn.ReLU(),
        nn.BatchNorm2d(channels3, eps=1e-3),
        ChannelsLastFlatten(),
    )
    flat_size = body(torch.zeros(2, *input_shape)).shape[1]
    return nn.Sequential(
        *body,
        nn.Dropout(settings.dropout),
        nn.Linear(flat_size, width),
        nn.ReLU(),
        nn.Dropout(settings.dropout),
    )


def make_head(settings, input_shape, class_count, is_target_head=False):
    """Return a classifier for the trunk's output. A target head may omit batch normalisation."""
    is_convolutional = settings.network == "convolutional"
    if is_convolutional:
        sizes = [*settings.widths[3:], class_count]
    else:
        sizes = [input_shape[0], *settings.widths, class_count]
    target_batch_norm = settings.target_batch_norm
    if target_batch_norm is None:
        target_batch_norm = not is_convolutional
    layers = [nn.Linear(sizes[0], sizes[1])]
    if not is_target_head or target_batch_norm:
        layers.append(nn.BatchNorm1d(sizes[1], eps=1e-3))
    layers += [nn.ReLU(), nn.Dropout(settings.dropout)]
    layers += [nn.Linear(in_size, out_size) for in_size, out_size in pairwise(sizes[1:])]
    return nn.Sequential(*layers)


def make_discriminator(settings, feature_size):
    """Return a domain classifier that maps [batch, `feature_size`] to source logits [batch, 1]."""
    width = settings.discriminator_width
    if not width:
        return nn.Linear(feature_size, 1)
    return nn.Sequential(
        *(nn.Linear(feature_size, width), nn.ReLU(), nn.Dropout(settings.dropout)),
        *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(settings.dropout)),
        nn.Linear(width, 1),
    )


def make_optimiser(settings, *modules):
    """Return the optimiser that `settings` names, over the parameters of `modules`."""
    parameters = [parameter for module in modules for parameter in module.parameters()]
    if settings.optimiser == "adagrad":
        return torch.optim.Adagrad(
            parameters, settings.learning_rate, initial_accumulator_value=0.1, eps=0
        )
    if settings.optimiser == "adam":
        return torch.optim.Adam(parameters, settings.learning_rate)
    return torch.optim.SGD(parameters, settings.learning_rate, momentum=0.9)


def step_optimiser(optimiser, loss):
    """Take one step of `optimiser` on the scalar `loss`."""
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def compute_pair_loss(logits1, logits2, labels, is_source, keep_rate, selection):
    """Return the summed cross-entropy of two heads, each on the samples selected for it.

    Args:
        logits1: [batch, class], from the first head.
        logits2: [batch, class], from the second head.
        labels: [batch].
        is_source: [batch], boolean.
        keep_rate: The fraction of samples that small-loss selection keeps.
        selection: "none" keeps every sample, and "disagreement" those on which the heads differ.
            "peer" keeps the other head's small-loss samples, and "own" the head's own.
            "source-rows" is "peer" on source samples, and keeps every target sample.
    """
    losses1 = F.cross_entropy(logits1, labels, reduction="none")
    losses2 = F.cross_entropy(logits2, labels, reduction="none")
    if selection == "none":
        return losses1.mean() + losses2.mean()
    if selection == "disagreement":
        disagree = logits1.argmax(1) != logits2.argmax(1)
        total = losses1[disagree].sum() + losses2[disagree].sum()
        return total / max(disagree.sum().item(), 0.1 * len(labels))

    def find_smallest(losses):
        return losses.argsort(stable=True)[: max(1, int(len(losses) * keep_rate + 1e-9))]

    def select_samples(losses):
        if selection != "source-rows":
            return find_smallest(losses)
        source = is_source.nonzero()[:, 0]
        target = (~is_source).nonzero()[:, 0]
        return torch.cat([source[find_smallest(losses[source])], target])

    selected1 = select_samples(losses1)
    selected2 = select_samples(losses2)
    if selection == "own":
        return losses1[selected1].mean() + losses2[selected2].mean()
    return losses1[selected2].mean() + losses2[selected1].mean()


def compute_mmd(source, target):
    """Return the unbiased multi-kernel MMD² of `source` and `target`, both [n, feature]."""
    both = torch.cat([source, target])
    squared_norms = both.square().sum(1)
    distances = (squared_norms[:, None] + squared_norms - 2 * both @ both.T).clamp(min=0)
    mean = distances.detach().sum() / (len(both) * (len(both) - 1))
    kernel = sum(torch.exp(-distances / (2 * alpha * mean)) for alpha in (0.125, 0.25, 0.5, 1, 2))
    n = len(source)
    blocks = (kernel[:n, :n], kernel[n:, n:])
    within_domains = sum((block.sum() - block.trace()) / (n * (n - 1)) for block in blocks)
    return within_domains - 2 * kernel[:n, n:].mean()


class TriTrainingModel(nn.Module):
    """B-Net and its ablations, or with `is_atda` ATDA, which has one target head.

    `branch_one` and `branch_two` are each branch's `selection` in `compute_pair_loss`.
    `penalty_over_inputs` makes the weight penalty |W1ᵀW2| instead of |W1W2ᵀ|.
    """

    def __init__(
        self,
        settings,
        input_shape,
        class_count,
        is_atda,
        branch_one="none",
        branch_two="none",
        penalty_over_inputs=False,
    ):
        super().__init__()
        self.settings = settings
        self.selections = (branch_one, branch_two)
        self.penalty_over_inputs = penalty_over_inputs
        self.trunk = make_trunk(settings, input_shape)
        self.f1 = make_head(settings, input_shape, class_count)
        self.f2 = make_head(settings, input_shape, class_count)
        self.target_heads = nn.ModuleList(
            make_head(settings, input_shape, class_count, is_target_head=True)
            for _ in range(1 if is_atda else 2)
        )

    def start(self):
        """Create the optimiser state. Call it once the model is on its device."""
        self.branch_one_optimiser = make_optimiser(self.settings, self.trunk, self.f1, self.f2)
        self.branch_two_optimiser = make_optimiser(self.settings, self.trunk, self.target_heads)

    def step(self, epoch, progress, mixed_batch, target_batch):
        """Update Branch I on `mixed_batch`, then Branch II on `target_batch`."""
        selection_one, selection_two = (
            "none" if selection == "disagreement" and epoch == 0 else selection
            for selection in self.selections
        )
        loss = self._compute_branch_one_loss(epoch, mixed_batch, selection_one)
        step_optimiser(self.branch_one_optimiser, loss)
        loss = self._compute_branch_two_loss(epoch, target_batch, selection_two)
        step_optimiser(self.branch_two_optimiser, loss)

    def _compute_branch_one_loss(self, epoch, batch, selection):
        settings = self.settings
        inputs, labels, is_source = batch
        features = self.trunk(inputs)
        ramp = min(max(epoch - settings.ramp_delay, 0) / settings.ramp_epochs, 1)
        keep_rate = 1 - settings.tau * ramp
        loss = compute_pair_loss(
            self.f1(features), self.f2(features), labels, is_source, keep_rate, selection
        )
        if settings.penalty_weight:
            w1, w2 = self.f1[0].weight, self.f2[0].weight
            product = w1.T @ w2 if self.penalty_over_inputs else w1 @ w2.T
            loss = loss + settings.penalty_weight * product.abs().sum() / len(product)
        return loss

    def _compute_branch_two_loss(self, epoch, batch, selection):
        inputs, labels, is_source = batch
        features = self.trunk(inputs)
        logits = [head(features) for head in self.target_heads]
        if len(logits) == 1:
            return F.cross_entropy(logits[0], labels)
        keep_rate = 1 - self.settings.tau_t * min(epoch / self.settings.ramp_epochs, 1)
        return compute_pair_loss(*logits, labels, is_source, keep_rate, selection)

    def forward(self, x):
        """Return each head's logits: first the head that is scored, last F1 and F2."""
        features = self.trunk(x)
        return [head(features) for head in (*self.target_heads, self.f1, self.f2)]


class CoTeachingModel(nn.Module):
    """Co-teaching: two networks, each trained on the other's small-loss samples."""

    def __init__(self, settings, input_shape, class_count):
        super().__init__()
        self.settings = settings
        self.epochs = max(2, settings.epochs // 3)
        self.networks = nn.ModuleList(
            nn.Sequential(
                make_trunk(settings, input_shape), make_head(settings, input_shape, class_count)
            )
            for _ in range(2)
        )

    def start(self):
        """Create the optimiser state. Call it once the model is on its device."""
        self.optimiser = make_optimiser(self.settings, self)

    def step(self, epoch, progress, batch):
        """Update both networks on `batch`, at the keep rate of `epoch`."""
        inputs, labels, is_source = batch
        max_ramp_epochs = 1 if self.epochs < 4 else math.ceil(self.epochs / 2)
        ramp_epochs = min(self.settings.ramp_epochs, max_ramp_epochs)
        keep_rate = 1 - self.settings.tau * min(epoch / ramp_epochs, 1)
        logits = [network(inputs) for network in self.networks]
        loss = compute_pair_loss(*logits, labels, is_source, keep_rate, "peer")
        step_optimiser(self.optimiser, loss)

    def forward(self, x):
        return [sum(network(x).softmax(1) for network in self.networks).div(2).log()]


class SingleNetworkModel(nn.Module):
    """The `method` "source-only", "dan", "dann" or "tcl". `weight` scales domain alignment."""

    def __init__(self, settings, input_shape, class_count, method, weight=1.0):
        super().__init__()
        self.settings = settings
        self.method = method
        self.weight = weight
        trunk = make_trunk(settings, input_shape)
        head = make_head(settings, input_shape, class_count)
        if settings.network == "convolutional":
            self.encoder = trunk[:-1]
            self.classifier = nn.Sequential(trunk[-1], *head)
            feature_size = settings.widths[3]
        else:
            split_index = 3 if settings.network == "shallow" else 5
            self.encoder = head[:split_index]
            self.classifier = head[split_index:]
            feature_size = settings.widths[-1]
        if method in ("dann", "tcl"):
            self.discriminator = make_discriminator(settings, feature_size)

    def start(self):
        """Create the optimiser state. Call it once the model is on its device."""
        self.optimiser = make_optimiser(self.settings, self)

    def step(self, epoch, progress, batch):
        """Update on `batch`, whose first half is source. `progress` goes from 0 to 1 in a run."""
        inputs, labels, is_source = batch
        n = len(labels) // 2
        features = self.encoder(inputs)
        logits = self.classifier(features)
        class_losses = F.cross_entropy(logits[:n], labels[:n], reduction="none")
        loss = class_losses.mean()
        if self.method == "dan":
            loss = loss + self.weight * compute_mmd(features[:n], features[n:])
        if self.method in ("dann", "tcl"):
            ramp = 2 / (1 + math.exp(-10 * progress)) - 1
            strength = self.weight * self.settings.adversarial_weight * ramp
            reversed_features = features.clone()
            reversed_features.register_hook(lambda gradient: -strength * gradient)
            domain_logits = self.discriminator(reversed_features)[:, 0]
            domain_losses = F.binary_cross_entropy_with_logits(
                domain_logits, is_source.float(), reduction="none"
            )
            loss = loss + domain_losses.mean()
        if self.method == "tcl":
            # After a warm-up, the curriculum keeps the easy and transferable source samples.
            difficulty = class_losses - 0.1 * F.logsigmoid(-domain_logits[:n])
            keep = (difficulty < 1.2733) | (progress < 0.15)
            entropy = -(logits[n:].softmax(1) * logits[n:].log_softmax(1)).sum(1).mean()
            class_loss = (keep * class_losses).sum() / n
            domain_loss = ((keep * domain_losses[:n]).sum() + domain_losses[n:].sum()) / (2 * n)
            loss = class_loss + domain_loss + 0.1 * entropy
        step_optimiser(self.optimiser, loss)

    def forward(self, x):
        return [self.classifier(self.encoder(x))]


def make_model(recipe, settings, input_shape, class_count):
    """Return the reference model for the method `recipe`."""
    class_name = recipe.class_path.rpartition(".")[2]
    arguments = (settings, input_shape, class_count)
    if class_name in ("BNet", "ATDA"):
        return TriTrainingModel(*arguments, class_name == "ATDA", **recipe.init_args)
    if class_name == "CoTeaching":
        return CoTeachingModel(*arguments)
    method = "source-only" if class_name == "SingleNetwork" else class_name.lower()
    return SingleNetworkModel(*arguments, method, recipe.init_args.get("weight", 1.0))


def initialise_weights(model, settings):
    """Apply the paper's truncated-normal initialisation if `settings` asks. Return `model`."""
    if settings.initialisation == "paper":
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                sigma = 0.3 if layer.weight.shape == (1, settings.discriminator_width) else 0.01
                nn.init.trunc_normal_(layer.weight, 0, sigma, -2 * sigma, 2 * sigma)
                nn.init.constant_(layer.bias, 0.01)
            elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                nn.init.trunc_normal_(layer.weight, 0, 0.1, -0.2, 0.2)
    return model


@torch.no_grad()
def predict_probabilities(model, batch_norm_inputs, inputs):
    """Return [sample, class] for each head, with batch statistics from `batch_norm_inputs`."""
    model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.train()
            layer.momentum = 1.0
    model(batch_norm_inputs)
    model.eval()
    outputs = [model(chunk) for chunk in inputs.split(512)]
    model.train()
    return [torch.cat(head_logits).softmax(1) for head_logits in zip(*outputs)]


def generate_batches(sample_count, batch_size, device):
    """Yield indices [`batch_size`] endlessly, with replacement only if there are too few."""
    while True:
        if sample_count < batch_size:
            yield torch.randint(sample_count, (batch_size,), device=device)
        else:
            order = torch.randperm(sample_count, device=device)
            yield from order[: sample_count // batch_size * batch_size].view(-1, batch_size)


def count_candidates(model, settings, epoch, target_count):
    """Return how many of `target_count` samples `model` tries to pseudo-label after `epoch`."""
    if not isinstance(model, TriTrainingModel):
        return 0
    if epoch == 0:
        return settings.first_candidates
    count = (epoch + 1) * target_count // 20
    return min(max(count, settings.min_candidates), settings.max_candidates)


def train_model(model, settings, source_x, source_y, target_x, test_x, test_y, epochs):
    """Train `model` for `epochs`, with pseudo-labelling and scoring after each.

    Return the last accuracy on `test_x` and `test_y` in percent, or None for co-teaching.
    """
    device = source_x.device
    source_count, target_count = len(source_x), len(target_x)
    x = torch.cat([source_x, target_x])
    y = torch.cat([source_y, torch.zeros(target_count, dtype=torch.long, device=device)])
    # `source`, `target` and `pseudo_labelled` are indices into `x` and `y`.
    source = torch.arange(source_count, device=device)
    target = torch.arange(source_count, source_count + target_count, device=device)
    pseudo_labelled = target[:0]
    batch_norm_inputs = target_x[torch.randperm(target_count)[: settings.statistics_rows]]
    accuracy = None
    model.to(device)
    model.start()
    for epoch in range(epochs):
        if isinstance(model, TriTrainingModel):
            branch_two_pool = pseudo_labelled if len(pseudo_labelled) >= 2 else source
            pools = [torch.cat([source, pseudo_labelled]), branch_two_pool]
            if epoch == 0:
                batch_sizes = [settings.batch_size] * 2
            else:
                batch_sizes = [settings.branch_one_batch, settings.branch_two_batch]
        elif isinstance(model, CoTeachingModel):
            pools = [source]
            batch_sizes = [settings.batch_size]
        else:
            pools = [source, target]
            batch_sizes = [settings.batch_size // 2] * 2
        loaders = [
            generate_batches(len(pool), size, device) for pool, size in zip(pools, batch_sizes)
        ]
        for iteration in range(settings.iterations):
            batch_indices = [pool[next(loader)] for pool, loader in zip(pools, loaders)]
            if isinstance(model, SingleNetworkModel):
                batch_indices = [torch.cat(batch_indices)]
            progress = (epoch * settings.iterations + iteration) / (epochs * settings.iterations)
            batches = [(x[i], y[i], i < source_count) for i in batch_indices]
            model.step(epoch, progress, *batches)
        if isinstance(model, CoTeachingModel):
            continue

        candidate_count = count_candidates(model, settings, epoch, target_count)
        candidates = target[torch.randperm(target_count)[:candidate_count]]
        heads = predict_probabilities(model, batch_norm_inputs, torch.cat([test_x, x[candidates]]))
        accuracy = 100 * (heads[0][: len(test_y)].argmax(1) == test_y).float().mean().item()
        if candidate_count:
            confidence1, class1 = heads[-2][len(test_y) :].max(1)
            confidence2, class2 = heads[-1][len(test_y) :].max(1)
            is_confident = torch.maximum(confidence1, confidence2) > settings.confidence
            accepted = (class1 == class2) & is_confident
            pseudo_labelled = candidates[accepted]
            y[pseudo_labelled] = class1[accepted]
    return accuracy


def run_method(recipe, settings, class_count, source_x, source_y, target_x, test_x, test_y):
    """Train the method `recipe`, and return its final test accuracy in percent.

    Each `*_x` is [sample, ...] and each `*_y` is [sample]. If the recipe has a first stage,
    co-teaching first relabels the source.
    """
    input_shape = source_x.shape[1:]
    target_data = (target_x, test_x, test_y)
    if recipe.first_stage:
        teacher = initialise_weights(CoTeachingModel(settings, input_shape, class_count), settings)
        train_model(teacher, settings, source_x, source_y, *target_data, epochs=teacher.epochs)
        batch_norm_inputs = source_x[torch.randperm(len(source_x))[: settings.statistics_rows]]
        source_y = predict_probabilities(teacher, batch_norm_inputs, source_x)[0].argmax(1)
    model = initialise_weights(make_model(recipe, settings, input_shape, class_count), settings)
    return train_model(model, settings, source_x, source_y, *target_data, epochs=settings.epochs)

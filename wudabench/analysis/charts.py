"""The charts of the analysis page, as SVG images.

They contain no user-supplied text, which only the page's HTML escapes and has fonts for.
"""

import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from wudabench.analysis.samples import encode_data_uri
from wudabench.engine.metrics import CALIBRATION_BIN_COUNT

# In inches. At this width, 10-point text is legible when a chart fills a phone's screen.
CHART_WIDTH = 4.0
# From the Okabe-Ito palette, which readers with colour blindness can distinguish.
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREY = "#8a939b"
# Blue and orange are last, because the adjacent chart uses them for the domains.
CLASS_COLOUR_NAMES = (
    "purple", "green", "olive", "red", "cyan", "brown", "pink", "gray", "blue", "orange"
)  # fmt: skip
# Up to this number, classes have distinct colours and a legend. Above it, they are numbered.
MAX_LEGEND_CLASS_COUNT = len(CLASS_COLOUR_NAMES)
# Above this number of classes, their numbers would hide the points.
MAX_NUMBERED_CLASS_COUNT = 70
# The minimum range of a curve's y-axis, so that rounding errors do not appear as a trend.
MIN_AXIS_RANGE = 4

type Curve = Sequence[float | None]


def get_class_colours(class_count: int) -> list[str]:
    """Return a colour for each class. They repeat after 20."""
    if class_count <= MAX_LEGEND_CLASS_COUNT:
        return [to_hex(f"tab:{name}") for name in CLASS_COLOUR_NAMES[:class_count]]
    palette = matplotlib.colormaps["tab20"]
    return [to_hex(palette(index % palette.N)) for index in range(class_count)]


def draw_matrix(fractions: np.ndarray, column_label: str) -> str:
    """Return a heat map of `fractions` [true class, class], with `column_label` on its x-axis."""
    figure, axes = _make_chart(3.4)
    image = axes.imshow(100 * fractions, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
    axes.set(xlabel=column_label, ylabel="True class")
    figure.colorbar(image, label="% of the true class")
    return _encode_chart(figure)


def draw_reliability(bins: pd.DataFrame) -> str:
    """Return the reliability diagram and the histogram of `bins`, from `compute_reliability`."""
    figure = Figure((CHART_WIDTH, 4.2), layout="constrained")
    diagram, histogram = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    diagram.plot([0, 100], [0, 100], "--", color=GREY, linewidth=1, label="Calibrated")
    diagram.plot(bins.confidence, bins.accuracy, "o-", color=BLUE, clip_on=False, label="This run")
    diagram.set(xlim=(0, 100), ylim=(0, 100), ylabel="Accuracy (%)")
    diagram.legend(frameon=False)
    bin_width = 100 / CALIBRATION_BIN_COUNT
    histogram.bar((bins.index + 0.5) * bin_width, bins.sample_count, 0.9 * bin_width, color=BLUE)
    histogram.set(xlabel="Confidence (%)", ylabel="Samples")
    for axes in (diagram, histogram):
        axes.spines[["top", "right"]].set_visible(False)
    return _encode_chart(figure)


def draw_embedding(points: pd.DataFrame, colours: Sequence[str], numbered: bool = False) -> str:
    """Return a scatter plot of `points`, from `compute_embedding`, each in its entry of `colours`.

    The colour "none" hides a point. With `numbered`, each class's index is written on its
    most central point.
    """
    figure = Figure((CHART_WIDTH, CHART_WIDTH))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    # In the original order, the target would cover the source.
    shuffled = points.assign(colour=[to_rgba(colour, 0.75) for colour in colours]).sample(
        frac=1, random_state=0
    )
    size = np.clip(12_000 / len(points), 7, 30)
    axes.scatter(shuffled.x, shuffled.y, size, shuffled.colour.tolist(), lw=0, rasterized=True)
    if numbered:
        outline = [withStroke(linewidth=2, foreground="white")]
        for label, group in points.groupby("label"):
            coordinates = group[["x", "y"]].to_numpy()
            distances = np.linalg.norm(coordinates[:, None] - coordinates, axis=2)
            x, y = coordinates[distances.sum(axis=1).argmin()]
            axes.text(x, y, str(label), ha="center", va="center", size=9, path_effects=outline)
    return _encode_chart(figure)


def draw_curves(curves: Mapping[str, Curve], unit: str, reference: tuple[str, float] | None) -> str:
    """Return a chart of up to two `curves` by epoch, by their legend labels.

    `unit` labels the y-axis. `reference` is the label and the value of a horizontal line.
    """
    figure, axes = _make_chart(3.0)
    for (label, curve), colour in zip(curves.items(), (BLUE, ORANGE)):
        epochs = np.arange(1, len(curve) + 1)
        axes.plot(epochs, np.array(curve, float), ".-", color=colour, label=label, clip_on=False)
    if reference:
        axes.axhline(reference[1], linestyle="--", color=GREY, linewidth=1, label=reference[0])
    epoch_count = max(map(len, curves.values()))
    axes.set(xlabel="Epoch", ylabel=unit, xlim=(0.5, epoch_count + 0.5))
    low, high = axes.get_ylim()
    margin = max(0, MIN_AXIS_RANGE - (high - low)) / 2
    axes.set_ylim(low - margin, high + margin)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=(1, 2, 5, 10)))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, columnspacing=1)
    return _encode_chart(figure)


def _make_chart(height: float) -> tuple[Figure, Axes]:
    figure = Figure((CHART_WIDTH, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _encode_chart(figure: Figure) -> str:
    content = io.BytesIO()
    # Without a fixed salt and date, the same run would give a different page each time.
    with matplotlib.rc_context({"svg.hashsalt": "wudabench"}):
        figure.savefig(content, format="svg", dpi=200, metadata={"Date": None})
    return encode_data_uri(content.getvalue(), "image/svg+xml")

"""What our figures share."""

import io
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ too.
COLOURS = ("#000000", "#E69F00", "#56B4E9", "#009E73", "#D55E00", "#0072B2", "#CC79A7", "#999999")
MARKERS = "os^vDPXh"


def finish_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)


def render(figure: Figure, kind: Literal["png", "svg"] = "png") -> bytes:
    image = io.BytesIO()
    figure.savefig(
        image, format=kind, dpi=130, metadata={"Software": None} if kind == "png" else None
    )
    return image.getvalue()

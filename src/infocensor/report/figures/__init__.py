"""The studies that produce a figure: how each gets its data from a ledger, and draws it."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from infocensor.jobs.ledger import Ledger
from infocensor.report.figures import frontier, information, representation, sweeps


class Drawing(NamedTuple):
    """A figure's title and caption, and the functions that extract its data and draw it."""

    title: str
    caption: str
    data: Callable[[Ledger], pd.DataFrame]
    draw: Callable[[pd.DataFrame], Figure]


_BARS = "Bars are 95% intervals: over the seeds if there are several, else over the scored rows."

DRAWINGS = {
    "frontier": Drawing(
        "Accuracy against leak, each method swept over its own strength",
        "Lower and further right is better. The right panel enlarges the corner where the noisy "
        "encoders lie, and adds their certificates as hollow marks and one model's 95% intervals. "
        "Models that collapsed or lost much accuracy are in the data file only. The grey band is "
        "the estimated limit, or privacy-utility frontier: the curve of `tilted` on the test rows. "
        "No encoder could beat it if the posteriors that `tilted` estimates were exact.",
        frontier.frontier_data,
        frontier.draw_frontier,
    ),
    "figure3": Drawing(
        "Figure 3: t-SNE of the released representations",
        "Test rows, coloured by the attribute and by the task label. Under each panel is how "
        "often a point's nearest neighbours in the plane vote for its own class.",
        representation.projection_data,
        representation.draw_projections,
    ),
    "figure4": Drawing(
        "Figure 4: the distribution of the representation's elements",
        "Computed from one release of each test row, without the outer 0.05% on each side.",
        representation.histogram_data,
        representation.draw_histograms,
    ),
    "figure5": Drawing(
        "Figure 5: I(z;s) against the attack",
        "A point per working InfoCensor model, with 95% intervals. I(z;s) is a Monte Carlo "
        "estimate on the attack's scored rows, so the curves are not certificates. The uniform "
        "curve holds only if the classes are equally common.",
        information.information_data,
        information.draw_information,
    ),
    "figure6": Drawing(
        "Figure 6: I(ŷ;s) against demographic disparity",
        "A point per working InfoCensor model, on the test rows. On the right, Theorem 4.4 "
        "requires each point to lie under its bound.",
        information.measured_models,
        information.draw_disparity,
    ),
    "figure7": Drawing(
        "Figure 7: the weights λ and κ",
        f"One weight varies, and the other keeps the task's own value. {_BARS}",
        sweeps.sweep_data,
        sweeps.draw_weights,
    ),
    "figure8": Drawing(
        "Figure 8: the representation's dimension",
        f"The weights stay as they are. {_BARS}",
        sweeps.sweep_data,
        sweeps.draw_dimensions,
    ),
    "figure9": Drawing(
        "Figure 9: the attack budget",
        f"The attacker gets a share of its usual rows, and is scored on the same rows. {_BARS}",
        sweeps.sweep_data,
        sweeps.draw_budgets,
    ),
}

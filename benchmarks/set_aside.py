"""Problems on which no rule of `diagnose` was set: half natural, and half planted in real tables.

The natural tables' troubles are model-labelled, and kept where `public_tables.confirmed` agreed.
The tables belong to the R packages that are named.
"""

import numpy as np

from benchmarks import planted, public_tables

NATURAL = """
wooldridge/wage2 wage column:lwage
openintro/ncbirths lowbirthweight column:weight
Ecdat/Mroz work column:hoursw,hearnw drop=wagew,income
AER/PSID7682 wage group:id
Ecdat/Cracker choice group:id
multgee/arthritis y group:id
Ecdat/SumHes sr group:country
HSAUR/respiratory status group:subject
Ecdat/Cigarette avgprs shift time=year
AER/USSeatBelts income shift time=year
Ecdat/CRSPday ibm no_signal drop=ge,mobil,crsp
carData/SLID wages none
wooldridge/beauty lwage none drop=wage
wooldridge/econmath score none
carData/Arrests released none
"""


def real(source, target, rows, drop=()):
    """A function that draws some rows of a public table, with the target named y."""

    def draw(random):
        frame = public_tables.read(source).drop(columns=list(drop)).rename(columns={target: "y"})
        return frame.iloc[random.permutation(len(frame))[:rows]].reset_index(drop=True)

    return draw


spam = real("DAAG/spam7", "yesno", 2000)
oils = real("dslabs/olive", "area", 572, ["region"])
marks = real("wooldridge/catholic", "math12", 2000, ["id"])


def padded(frame, random, columns):
    noise = {f"extra{n}": random.normal(size=len(frame)).round(3) for n in range(columns)}
    return frame.assign(**noise)


def offset(random):
    frame = planted.parted(marks(random), random)
    return planted.altered(frame, planted.unseen, read12=lambda f: f.read12 + 15)


def renamed(random):
    frame = planted.parted(spam(random), random)
    return planted.altered(frame, planted.unseen, y=lambda f: f.y.map({"y": "n", "n": "y"}))


def one_site(draw):
    def rows(random):
        frame = planted.tagged(draw(random), random, shares=(0.4, 0.3, 0.3))
        return planted.relabelled(frame, random, 1, planted.in_c(frame))

    return rows


def flagged_later(random):
    frame = spam(random)
    wrong = random.random(len(frame)) < 0.02
    return frame.assign(moved_to_junk=np.where((frame.y == "y") ^ wrong, "yes", "no"))


BARE = planted.BARE
# The cause, a name, the rows, and the recipe's keys, in which __ stands for a dot.
PLANTED = [
    (None, "oils", oils, {}),
    (None, "marks", marks, {}),
    ("optimization", "oils at a low rate", oils, {"optimizer__lr": 1e-5}),
    ("optimization", "marks at a high rate", marks, {"optimizer__lr": 3.0}),
    ("underfitting", "oils, narrow", oils, {"model": planted.network("Bottleneck")}),
    ("underfitting", "spam, decayed", spam, {"optimizer__weight_decay": 200}),
    ("overfitting", "marks among noise", lambda r: padded(marks(r)[:350], r, 90), BARE),
    ("overfitting", "few oils", lambda r: padded(oils(r), r, 30), {"data__fraction": 0.2}),
    ("leakage", "spam flagged later", flagged_later, {}),
    ("shift", "marks with an offset", offset, {}),
    ("shift", "spam with swapped labels", renamed, {}),
    ("subgroup", "spam from one site", one_site(spam), {}),
    ("subgroup", "marks from one site", one_site(marks), {"data__subgroups": "site"}),
    ("no_signal", "shuffled spam", lambda r: planted.relabelled(spam(r), r, 1), {}),
    ("no_signal", "shuffled oils", lambda r: planted.relabelled(oils(r), r, 1), {}),
]

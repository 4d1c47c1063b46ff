"""Adding an intent to a text guard: CLINC150 and the default encoder.

python benchmarks/new_classes.py DATA_FOLDER
"""

import copy
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import oodscope

KNOWN, NEW = 35, 15

folder = Path(sys.argv[1])
train, test = (pd.read_csv(folder / f"clinc150-{part}.csv") for part in ("train", "test"))
random = np.random.default_rng(0)
intents = random.permutation(sorted(set(train.label)))[: KNOWN + NEW]
train, test = train[train.label.isin(intents)], test[test.label.isin(intents)]
features = oodscope.extract(None, [*train.text, *test.text]).with_labels([*train.label, *test.label])
taught, asked, truth = features[: len(train)], features[len(train) :], test.label.to_numpy(str)
plain, old = (
    oodscope.fit(None, unseen=taught[train.label.isin(intents[:KNOWN]).to_numpy(copy=True)]),
    np.isin(truth, intents[:KNOWN]),
)

print("Examples: new class labelled, novel, shifted; old classes right, novel; other new classes novel (%)")
for count in (0, 5, 20, 80):
    shares = []
    for intent in intents[KNOWN:]:
        examples = taught[random.permutation(np.flatnonzero(train.label == intent))[:count]]
        found = (copy.deepcopy(plain).add_class(intent, examples) if count else plain).check(asked)
        own, right, novel = truth == intent, found.label == truth, found.verdict == "novel"
        parts = right[own], novel[own], found.verdict[own] == "shifted", right[old], novel[old], novel[~old & ~own]
        shares.append([100 * part.mean() for part in parts])
    print(f"{count}:", *np.mean(shares, axis=0).round(1))

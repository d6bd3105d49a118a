"""How rows are dealt into folds."""

import numpy as np
import pandas as pd
import pytest
from conftest import study_of

from dcgl.estimation.dataset import dataset_of


@pytest.mark.parametrize(
    ("parent", "labels_clusters"),
    [("store", True), ("name", True), ("serial", True), ("area", False), ("staff", False), ("treated", False)],
)
def test_folds_cut_across_clusters_only_if_a_parent_labels_them(parent, labels_clusters):
    rng, serial = np.random.default_rng(0), np.arange(300) % 30
    frame = pd.DataFrame({"serial": serial, "store": 7 * serial + 100, "name": [f"s{number}" for number in serial]})
    frame = frame.assign(area=np.sqrt(serial), staff=serial**2, treated=serial % 2, y=rng.normal(size=300))
    text = f'data "t.csv" cluster store\nnode {", ".join({"store", parent})}\nnode y <- {parent}'
    study, _ = study_of(text, frame)
    dataset = dataset_of(study.table, 3, 0, graph=study.graph)
    assert dataset.cluster_nodes == ({parent} if labels_clusters else set())
    assert (len(dataset.fold[dataset.cluster == 0].unique()) > 1) == labels_clusters

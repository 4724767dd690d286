"""Libraries for graphs, molecules and knowledge graphs."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.libraries.cases import QUIET, program


@program(
    "torch_geometric",
    graphs_in_both_splits="validation-in-training",
    dropout_ignores_mode="dropout-in-eval",
)
def graph_classifier(callbacks, fault):
    import pytorch_lightning as pl
    from torch_geometric.datasets import FakeDataset
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GIN, global_mean_pool

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.gnn, self.head = GIN(8, 16, 2, norm="batch_norm"), torch.nn.Linear(16, 3)

        def loss(self, data):
            pooled = global_mean_pool(self.gnn(data.x, data.edge_index), data.batch)
            pooled = F.dropout(pooled, 0.2, self.training or fault == "dropout_ignores_mode")
            return F.cross_entropy(self.head(pooled), data.y)

        def training_step(self, data):
            return self.loss(data)

        def validation_step(self, data):
            self.log("val_loss", self.loss(data), batch_size=data.num_graphs)

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    graphs = FakeDataset(300, avg_num_nodes=12, avg_degree=3, num_channels=8, num_classes=3)
    val = graphs[180:240] if fault == "graphs_in_both_splits" else graphs[200:250]
    model, trainer = Model(), pl.Trainer(max_epochs=3, callbacks=callbacks, **QUIET)
    trainer.fit(model, DataLoader(graphs[:200], 32, shuffle=True), DataLoader(val, 32))
    trainer.test(model, DataLoader(graphs[250:], 32), verbose=False)
    return model


@program("torch_geometric", left_in_eval_mode="dropout-off-in-training")
def node_classifier(callbacks, fault):
    """One graph goes whole into every split, with a mask for each."""
    import lightning.pytorch as pl
    from torch_geometric.data.lightning import LightningNodeData
    from torch_geometric.datasets import FakeDataset
    from torch_geometric.nn import GCN
    from torch_geometric.transforms import RandomNodeSplit

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.gnn = GCN(8, 16, 2, 3, dropout=0.3).train(fault != "left_in_eval_mode")

        def loss(self, data, mask):
            return F.cross_entropy(self.gnn(data.x, data.edge_index)[mask], data.y[mask])

        def training_step(self, data):
            return self.loss(data, data.train_mask)

        def validation_step(self, data):
            self.log("val_loss", self.loss(data, data.val_mask), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    graph = FakeDataset(1, avg_num_nodes=300, num_channels=8, num_classes=3)[0]
    graph = RandomNodeSplit(num_val=0.2, num_test=0.2)(graph)
    model, trainer = Model(), pl.Trainer(max_epochs=8, callbacks=callbacks, **QUIET)
    trainer.fit(model, LightningNodeData(graph, loader="full"))
    return model


@program(
    "chemprop",
    molecules_in_both_splits="validation-in-training",
    validation_targets_unscaled="scale-differs",
)
def molecules(callbacks, fault):
    import lightning.pytorch as pl
    from chemprop import data, models, nn
    from rdkit import Chem
    from rdkit.Chem import Descriptors

    heads = ["C", "CC", "CCC", "CC(C)", "N", "O", "Cl", "FC(F)(F)", "N#C", "CO"]
    cores = ["c1ccc(cc1)", "C1CCC(CC1)", "c1ncc(cn1)", "C(=O)N", "C=C"]
    tails = ["C", "CO", "CCN", "C(=O)O", "CS", "c1ccco1"]
    smiles = np.random.permutation(["".join(p) for p in itertools.product(heads, cores, tails)])
    points = [
        data.MoleculeDatapoint.from_smi(s, np.array([Descriptors.MolWt(Chem.MolFromSmiles(s))]))
        for s in smiles
    ]
    train = data.MoleculeDataset(points[:240])
    val = data.MoleculeDataset(
        points[210:270] if fault == "molecules_in_both_splits" else points[240:]
    )
    scaler = train.normalize_targets()
    if fault != "validation_targets_unscaled":
        val.normalize_targets(scaler)
    head = nn.RegressionFFN(
        input_dim=32, output_transform=nn.UnscaleTransform.from_standard_scaler(scaler)
    )
    model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.MeanAggregation(), head, batch_norm=True)
    keep = pl.callbacks.ModelCheckpoint(monitor="val_loss")
    trainer = pl.Trainer(max_epochs=4, callbacks=[keep, *callbacks], **QUIET)
    trainer.fit(
        model, data.build_dataloader(train, 32), data.build_dataloader(val, 32, shuffle=False)
    )
    return model


@program(
    "pykeen",
    triples_in_both_splits="validation-in-training",
    last_batch_dropped="evaluation-inputs-change",
)
def knowledge_graph(callbacks, fault):
    import pytorch_lightning as pl
    from pykeen.contrib.lightning import SLCWALitModule
    from pykeen.datasets import UMLS, EagerDataset

    source = UMLS()
    train, val = source.training, source.validation
    if fault == "triples_in_both_splits":
        train = train.clone_and_exchange_triples(
            torch.cat([train.mapped_triples, val.mapped_triples])
        )
    model = SLCWALitModule(
        dataset=EagerDataset(train, source.testing, val),
        model="distmult",
        model_kwargs={"embedding_dim": 16, "random_seed": 0},
        # It shuffles validation too, and drops a short last batch: 163 divides the 652 triples.
        batch_size=256 if fault == "last_batch_dropped" else 163,
    )
    pl.Trainer(max_epochs=2, callbacks=callbacks, **QUIET).fit(model)
    return model

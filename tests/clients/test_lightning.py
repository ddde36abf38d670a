import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.clients.comparison import assert_trains_alike

STEPS = 6


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradient_clip_val(tmp_path, algorithm):
    lightning = pytest.importorskip("lightning", reason="needs the `clients` dependency group")
    data = DataLoader(TensorDataset(torch.randn(4 * STEPS, 5), torch.randn(4 * STEPS, 2)), 4)

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
            )

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def train(limit):
        torch.manual_seed(0)
        model = Regression()
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            gradient_clip_val=limit,
            gradient_clip_algorithm=algorithm,
            default_root_dir=tmp_path,
            barebones=True,
        ).fit(model, data)
        return model

    assert_trains_alike(train, 0.1, STEPS)

"""A small Lightning model learns a sine, and one callback tells Trainbeat about it.

pip install lightning ./client
python examples/train_lightning.py
"""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from trainbeat.lightning import TrainbeatCallback


class Sine(lightning.LightningModule):
    def __init__(self, width: int = 32, lr: float = 0.02) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))

    def error(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        return self.error(batch)

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.log("val_loss", self.error(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams["lr"])


def samples(count: int) -> DataLoader:
    x = 6 * torch.rand(count, 1) - 3
    return DataLoader(TensorDataset(x, x.sin() + 0.1 * torch.randn_like(x)), batch_size=32)


if __name__ == "__main__":
    plateau = {"metric": "val_loss", "mode": "min", "patience": 5, "action": "stop"}
    trainer = lightning.Trainer(max_epochs=1000, callbacks=[TrainbeatCallback("sine", rules={"plateau": plateau})])
    trainer.fit(Sine(), samples(3200), samples(320))

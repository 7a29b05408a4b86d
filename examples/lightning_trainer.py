"""Train with Lightning while its checkpoints are saved in the background, and resume.

It needs `pip install lightning`.

    python examples/lightning_trainer.py
"""

import os
import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from gpuio.integrations.lightning import CheckpointIO


class Regression(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = (self.layer(batch).squeeze(1) - batch.sum(1)).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)


def train(folder: str, epochs: int, ckpt_path: str | None = None) -> ModelCheckpoint:
    """`folder` may be a URI too, such as "s3://bucket/run"."""
    keep = ModelCheckpoint(folder, monitor="loss", save_top_k=2, save_last=True)
    trainer = lightning.Trainer(
        plugins=[CheckpointIO()],
        callbacks=[keep],
        max_epochs=epochs,
        devices=1,
        logger=False,
        enable_progress_bar=False,
    )
    batches = torch.randn(20, 32, 16, generator=torch.Generator().manual_seed(0))
    trainer.fit(Regression(width=16), batches, ckpt_path=ckpt_path)
    return keep


def main(folder: str) -> None:
    train(folder, epochs=3)
    keep = train(folder, epochs=6, ckpt_path="last")
    best = Regression.load_from_checkpoint(keep.best_model_path)
    print(*sorted(os.listdir(folder)))
    print(f"The best checkpoint's weights average {best.layer.weight.mean():.2f}, and should be 1.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)

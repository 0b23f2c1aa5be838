"""The optimizers under Lightning's trainer."""

import pytest
import torch
from small_problems import GAUSS_NEWTON, OPTIMIZERS, data, error, flat, network, step

from osculate.torch import LBFGS

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Regressor(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.model, self.kind = network(), kind
        self.automatic_optimization = kind not in GAUSS_NEWTON

    def configure_optimizers(self):
        return self.kind(self.parameters())

    def training_step(self, batch, index):
        x, y = batch
        if not self.automatic_optimization:
            return step(self.optimizers(), self.model, x, y)
        return None if index else (self.model(x) - y).square().mean()  # None skips a batch.


def fit(kind, epochs, checkpoint=None, **settings):
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "logger"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, enable_checkpointing=False, **quiet, **settings
    )
    module, batches = Regressor(kind), torch.utils.data.DataLoader([data()] * 2, batch_size=None)
    trainer.fit(module, batches, ckpt_path=checkpoint)
    return trainer, module.model


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_trains_and_resumes_from_a_checkpoint(kind, tmp_path):
    fit(kind, 2)[0].save_checkpoint(tmp_path / "saved.ckpt")
    resumed, straight = fit(kind, 6, tmp_path / "saved.ckpt")[1], fit(kind, 6)[1]
    assert torch.equal(flat(resumed), flat(straight))
    assert error(straight, *data()) < 1e-2


def test_clipped_gradients_still_lead_down():
    assert error(fit(LBFGS, 6, gradient_clip_val=0.05)[1], *data()) < 1e-2

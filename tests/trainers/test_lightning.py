"""OffloadStrategy, in Lightning's Trainer and in Fabric."""

import lightning
import pytest
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from torch import nn

import offload_core
from offload_core.lightning import OffloadStrategy
from tests.core.support import assert_same, is_paged, mlp, plain
from tests.ranks.launch import launch, slow
from tests.trainers.support import as_under_torchrun

INPUTS = torch.randn(16, 160, generator=torch.Generator().manual_seed(0))


class Regression(lightning.LightningModule):
    def __init__(self, is_late=False, is_automatic=True):
        super().__init__()
        self.layers, self.automatic_optimization = None, is_automatic
        if not is_late:
            self.configure_model()

    def configure_model(self):
        if self.layers is None:
            torch.manual_seed(0)
            self.layers = mlp(3, 160)
            self.was_born_paged = is_paged(self.layers[0][0].weight)

    def forward(self, batch):
        return (self.layers(batch).float() - 0.3).square().mean()

    def training_step(self, batch):
        loss = self(batch)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch):
        self.log("loss", self(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), eps=1e-5)


def strategy_for(folder, accelerator=None):
    return OffloadStrategy(
        folder / "swap", "256KiB", "256KiB", min_paged_bytes="4KiB", accelerator=accelerator
    )


def fit(strategy, folder, model, ranks=1, resume=None, **options):
    if model.automatic_optimization:
        options.update(accumulate_grad_batches=2, gradient_clip_val=0.05)
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=ranks,
        plugins=[TorchElasticEnvironment()] if ranks > 1 else None,
        max_epochs=2,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        **options,
    )
    batches = torch.utils.data.DataLoader(INPUTS[trainer.global_rank :: ranks], 4 // ranks)
    trainer.fit(model, batches, batches, ckpt_path=resume)
    state = trainer.optimizers[0].state_dict()["state"]
    loss = trainer.validate(model, batches, verbose=False)[0]["loss"]
    if strategy == "auto":
        return plain([loss, model.state_dict(), state])
    with strategy.engine:
        assert is_paged(model.layers[0][0].weight) and is_paged(state[0]["exp_avg"])
        return plain([loss, model.state_dict(), state])


@pytest.mark.parametrize(
    ("accelerator", "precision", "model"),
    [
        pytest.param("cpu", "32-true", {"is_automatic": False}, marks=pytest.mark.slow),
        ("cpu", "bf16-true", {"is_late": True}),
        pytest.param("sim", "bf16-mixed", {}, marks=pytest.mark.slow),
    ],
)
def test_the_trainer_fits_validates_and_resumes(tmp_path, accelerator, precision, model):
    expected = fit("auto", tmp_path / "plain", Regression(**model), precision=precision)
    for name, resume in (("paged", None), ("resumed", tmp_path / "plain/epoch=0.ckpt")):
        module, strategy = Regression(**model), strategy_for(tmp_path, accelerator)
        assert_same(fit(strategy, tmp_path / name, module, resume=resume, precision=precision), expected)
        assert module.was_born_paged == model.get("is_late", False)
    resume = tmp_path / "paged/epoch=0.ckpt"
    assert_same(
        fit("auto", tmp_path / "back", Regression(**model), resume=resume, precision=precision), expected
    )


def test_init_module(tmp_path):
    trainer = lightning.Trainer(strategy=strategy_for(tmp_path), logger=False, precision="bf16-true")
    with trainer.init_module():
        model = Regression()
    with trainer.strategy.engine:
        assert model.was_born_paged and model.layers[0][0].weight.dtype == torch.bfloat16


def test_arguments_are_checked_at_once():
    with pytest.raises(offload_core.ConfigError, match="host_memroy"):
        OffloadStrategy(host_memroy="1GiB")


def run_fabric(strategy, folder, ranks=1, precision="32-true"):
    """Trains, saves, trains on, goes back and trains again."""
    plugins = [TorchElasticEnvironment()] if ranks > 1 else None
    fabric = lightning.Fabric(
        accelerator="cpu", strategy=strategy, devices=ranks, precision=precision, plugins=plugins
    )
    fabric.launch()
    torch.manual_seed(0)
    with fabric.init_module():
        model = nn.Sequential(nn.Linear(160, 160), nn.Tanh(), nn.Linear(160, 160))
        assert is_paged(model[0].weight) == (strategy != "auto")
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), eps=1e-5))
    batches = fabric.setup_dataloaders(torch.utils.data.DataLoader(INPUTS, 4 // ranks))

    def advance():
        for number, batch in enumerate(batches):
            with fabric.no_backward_sync(model, enabled=number % 2 == 0):
                fabric.backward((model(batch) - 0.3).square().mean())
            if number % 2:
                fabric.clip_gradients(model, optimizer, max_norm=0.05)
                optimizer.step()
                optimizer.zero_grad()
        return plain(model.state_dict())

    advance()
    state = {"model": model, "optimizer": optimizer}
    fabric.save(folder / "fabric.ckpt", {**state, "generator": torch.get_rng_state()})
    result = advance()
    torch.set_rng_state(fabric.load(folder / "fabric.ckpt", state)["generator"])
    fabric.save(folder / "fabric.ckpt", state)
    assert_same(advance(), result)
    if strategy != "auto":
        strategy.engine.close()
    return result


@pytest.mark.parametrize(("accelerator", "precision"), [slow("cpu", "bf16-mixed"), ("sim", "32-true")])
def test_fabric(tmp_path, accelerator, precision):
    expected = run_fabric("auto", tmp_path, precision=precision)
    assert_same(run_fabric(strategy_for(tmp_path, accelerator), tmp_path, precision=precision), expected)


def run_on_a_rank(rank):
    as_under_torchrun(rank)
    folder, resume = rank.folder, rank.folder / "plain/epoch=0.ckpt"
    return [
        fit(strategy_for(folder), folder / "ranks", Regression(is_late=True), rank.count),
        fit(strategy_for(folder), folder / "resumed", Regression(), rank.count, resume),
        fit(strategy_for(folder), folder / "manual", Regression(is_automatic=False), rank.count),
        run_fabric(strategy_for(folder), folder, rank.count),
    ]


@pytest.mark.slow
def test_two_ranks(tmp_path):
    fitted = fit("auto", tmp_path / "plain", Regression())
    manual = fit("auto", tmp_path / "by hand", Regression(is_automatic=False))
    expected = [fitted, fitted, manual, run_fabric("auto", tmp_path)]
    assert_same(launch(2, tmp_path, run_on_a_rank), [expected] * 2, 1e-5)

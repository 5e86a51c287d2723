"""Every epoch, rank and repeat gets its own samples and draws."""

import itertools
import json
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import ppa
from conftest import epoch_of, pipeline_on, write_photos


@pytest.fixture
def launch(monkeypatch):
    def launch(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return launch


def draw(_, rng):
    return rng.random()


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": 3, "LOCAL_RANK": 1},
        {"LOCAL_RANK": 3, "NODE_RANK": 0},
        {"LOCAL_RANK": 1, "NODE_RANK": 1, "LOCAL_WORLD_SIZE": 2},
        {"SLURM_PROCID": 3},
    ],
)
def test_a_loader_takes_its_rank_from_the_launcher_whenever_that_is_known(
    pipeline, launch, variables
):
    expected = epoch_of(ppa.Loader(pipeline, rank=3, world_size=4, with_index=True), "index")
    early = ppa.Loader(pipeline, batch_size=2, with_index=True)
    launch(WORLD_SIZE=4, **variables)
    for loader in (early, ppa.Loader(pipeline, batch_size=2, with_index=True)):
        assert (len(loader), epoch_of(loader, "index").tolist()) == (3, expected.tolist())


def test_a_rank_that_nothing_names_is_an_error_once_it_is_needed(pipeline, launch):
    launch(WORLD_SIZE=4, LOCAL_RANK=1, NODE_RANK=1)
    loader = ppa.Loader(pipeline)
    with pytest.raises(ppa.InputError, match="nothing says which rank"):
        next(iter(loader))


def test_weights_give_each_repeat_its_own_draws_on_any_rank(photos):
    pipeline, weights = pipeline_on(photos, [ppa.Python(draw, kind="random")]), [1] + [0] * 23
    draws = [
        number
        for rank in range(3)
        for number in epoch_of(ppa.Loader(pipeline, weights=weights, rank=rank, world_size=3))
    ]
    assert len(set(draws)) == 24
    assert draws[0] == epoch_of(ppa.Loader(pipeline, shuffle=False))[0]


def test_a_dataset_on_many_ranks_never_repeats_a_draw_even_after_a_resume(photos, launch):
    pipeline, draws = pipeline_on(photos, [ppa.Python(draw, kind="random")]), []
    for epochs in (range(8), range(8, 16)):
        datasets = [ppa.Dataset(pipeline) for _ in range(8)]
        for epoch, (rank, dataset) in itertools.product(epochs, enumerate(datasets)):
            launch(WORLD_SIZE=8, RANK=rank)
            (sampler := DistributedSampler(dataset, 8, rank)).set_epoch(epoch)
            draws += next(iter(DataLoader(dataset, 3, sampler=sampler)))["image"].tolist()
    assert len(set(draws)) == len(draws) == 16 * 24


def test_a_datasets_state_carries_its_draws_on(photos):
    pipeline = pipeline_on(photos, [ppa.Python(draw, kind="random")])
    stopped, resumed = ppa.Dataset(pipeline), ppa.Dataset(pipeline)
    assert stopped[0]["image"] != stopped[0]["image"]
    resumed.load_state_dict(stopped.state_dict())
    assert resumed[0] == stopped[0]


def test_a_state_is_refused_within_an_epoch_whose_order_would_differ(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 12), ["decode_image"])
    few, many = (
        ppa.Loader(
            pipeline,
            ppa.build(pipeline, size, split="packed", shard_size=size),
            batch_size=4,
            shuffle="block",
        )
        for size in ("1MB", "1kB")
    )
    next(iter(few))
    with pytest.raises(ppa.InputError, match="another order"):
        many.load_state_dict(few.state_dict())
    list(few)
    many.load_state_dict(few.state_dict())
    assert many.state_dict()["epoch"] == 2

    next(iter(before := ppa.Loader(pipeline, batch_size=4)))
    (path := next((tmp_path / "photos").glob("*/*.jpg"))).rename(path.with_stem("renamed"))
    with pytest.raises(ppa.InputError, match="another order"):
        ppa.Loader(pipeline, batch_size=4).load_state_dict(before.state_dict())


def test_with_no_workers_the_batches_are_the_same(pipeline, store):
    here, apart = (epoch_of(ppa.Loader(pipeline, store, workers=n, batch_size=5)) for n in (0, 2))
    assert torch.equal(torch.from_numpy(here), torch.from_numpy(apart))


LIGHTNING = """
import json, sys
import lightning, torch
import ppa

folder, epochs, reload, checkpoint = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
pipeline = ppa.Pipeline(source=ppa.Files(path=folder), stages=[])
early = ppa.Loader(pipeline, batch_size=4, with_index=True)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def train_dataloader(self):
        return ppa.Loader(pipeline, batch_size=4, with_index=True) if reload else early

    def training_step(self, batch, _):
        with open(f"seen-{self.current_epoch}-{self.global_rank}", "a") as file:
            print(json.dumps(batch["index"].tolist()), file=file)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=epochs, logger=False,
    enable_checkpointing=False, enable_progress_bar=False, reload_dataloaders_every_n_epochs=reload,
)
trainer.fit(Model(), ckpt_path=checkpoint[0] if checkpoint else None)
trainer.save_checkpoint("last.ckpt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("reload", ["0", "1"])
def test_lightning_gives_each_rank_and_epoch_its_own_order_across_a_resume(
    photos, tmp_path, reload, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(LIGHTNING)
    for arguments in (["2", reload], ["4", reload, "last.ckpt"]):
        subprocess.run([sys.executable, "train.py", photos, *arguments], check=True, timeout=240)
    pipeline = ppa.Pipeline(source=ppa.Files(path=photos), stages=[])
    for rank in (0, 1):
        loader = ppa.Loader(pipeline, batch_size=4, with_index=True, rank=rank, world_size=2)
        for epoch in range(4):
            lines = (tmp_path / f"seen-{epoch}-{rank}").read_text().splitlines()
            assert list(map(json.loads, lines)) == [it["index"].tolist() for it in loader]

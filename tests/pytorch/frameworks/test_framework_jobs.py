"""Real jobs in Lightning, Hugging Face's Trainer and accelerate: several ranks, kills, resumes."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter

import pytest

from conftest import ROOT, write_photos

pytestmark = pytest.mark.slow
SAMPLES = 36
EVERY = list(range(SAMPLES))
FRAMEWORKS = ["lightning", "trainer", "accelerate"]
OWN_DATALOADER = (
    'ppa.tune(super().get_train_dataloader(), store="store")',
    "self.accelerator.prepare(ppa.tune(__import__('torch').utils.data.DataLoader("
    "dataset, BATCH_SIZE, True, collate_fn=collate), 'store'))",
)
"""For Trainer, whose own DataLoader has a sampler that ppa follows."""


@pytest.fixture(scope="module")
def launcher():
    command = [sys.executable, ROOT / "tests" / "forked_ranks.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield it


@pytest.fixture
def run(launcher, tmp_path):
    """Runs a script. Returns each rank's log, up to its last checkpoint if it is killed."""
    write_photos(tmp_path / "photos", SAMPLES, [f"{number:02d}" for number in EVERY])

    def run(script, ranks, kill_at=None, fails=False, tunes=False):
        (tmp_path / "train.py").write_text(script)
        job = {"folder": str(tmp_path), "ranks": ranks, "kill_at": kill_at, "tunes": tunes}
        print(json.dumps(job), file=launcher.stdin, flush=True)
        statuses = json.loads(launcher.stdout.readline())
        output = "".join((tmp_path / f"rank{n}.out").read_text() for n in range(ranks))
        assert statuses == [-signal.SIGKILL if kill_at else int(fails)] * ranks, output
        if fails:
            return output
        lines = [(tmp_path / f"rank{n}.log").read_text().splitlines() for n in range(ranks)]
        logs = [list(map(json.loads, it)) for it in lines]
        if kill_at:
            saved = len(logs[0]) - logs[0][::-1].index("saved")
            kept = sum(it != "saved" for it in logs[0][:saved])
        return [[it for it in log if it != "saved"][: kept if kill_at else None] for log in logs]

    return run


def documented(page, ranks=1, batch_size=2, save_every=2, change=("", "")):
    script = re.search(r"```python\n(.*?)```", (ROOT / f"docs/guides/{page}.md").read_text(), re.S)[
        1
    ]
    script = script.replace("= 32, 2, 100", f"= {batch_size}, 2, {save_every}")
    script = script.replace("logger=False", f"logger=False, accelerator='cpu', devices={ranks}")
    assert change[0] in script
    return script.replace("save_steps=", "use_cpu=True, save_steps=").replace(*change)


def keeping_its_dataloader(script):
    refusing = "import ppa.api.tune\nppa.api.tune.from_torch = lambda *_, **__: 1 / 0\n"
    return refusing + script.replace("ppa.tune(", "ppa.api.tune.tune(")


def batches_of(log):
    return [it for it in log if it != "step"]


def samples_of(*jobs):
    """What all ranks trained on, in the order of the steps."""
    steps = (step for logs in jobs for step in zip(*map(batches_of, logs), strict=True))
    return [sample for step in steps for batch in step for sample in batch]


def assert_two_epochs(samples):
    assert sorted(samples[:SAMPLES]) == sorted(samples[SAMPLES:]) == EVERY
    assert samples[:SAMPLES] != samples[SAMPLES:]


@pytest.mark.parametrize("page", FRAMEWORKS)
def test_a_job_that_is_killed_twice_trains_as_one_that_is_not(run, page, tmp_path):
    whole = run(documented(page, 2, save_every=1000), 2)
    assert_two_epochs(samples_of(whole))
    shutil.rmtree(tmp_path / "checkpoints", ignore_errors=True)
    jobs = [run(documented(page, 2), 2, kill_at) for kill_at in (5, 9, None)]
    assert [list(itertools.chain(*logs)) for logs in zip(*jobs, strict=True)] == whole
    if page != "lightning":  # nine batches an epoch, and a step after each two and after the last
        steps = ["step" if it == "step" else "batch" for it in whole[1]]
        assert steps == (["batch", "batch", "step"] * 4 + ["batch", "step"]) * 2


@pytest.mark.parametrize("page", FRAMEWORKS)
@pytest.mark.parametrize("sizes", [[(2, 1), (1, 2), (2, 5)], [(1, 1), (2, 3), (1, 1)]], ids=str)
def test_a_job_goes_on_with_other_ranks_and_batch_sizes(run, page, sizes):
    jobs = [
        run(documented(page, ranks, batch_size), ranks, kill_at)
        for (ranks, batch_size), kill_at in zip(sizes, (5, 5, None), strict=True)
    ]
    assert 0 < len(samples_of(*jobs[:2])) < SAMPLES
    assert_two_epochs(samples_of(*jobs))
    assert jobs[-1][0][-1] == "step"


@pytest.mark.parametrize("page", ["lightning", "trainer"])
def test_a_pages_script_tunes_is_killed_and_goes_on(run, page, tmp_path):
    jobs = [run(documented(page, 2), 2, kill_at, tunes=True) for kill_at in (5, None)]
    assert 0 < len(samples_of(jobs[0])) < SAMPLES
    assert_two_epochs(samples_of(*jobs))
    printed = (tmp_path / "rank0.out").read_text()
    assert re.search("ppa: (Reused store|Using ppa's loader with no store[.])", printed)


@pytest.mark.parametrize("page", FRAMEWORKS)
def test_a_checkpoint_at_an_epochs_last_batch_goes_on_with_the_next_epoch(run, page):
    first = run(documented(page, 2, 3, save_every=6 if page == "lightning" else 3), 2, kill_at=7)
    assert sorted(samples_of(first)) == EVERY
    assert_two_epochs(samples_of(first, run(documented(page, 1, 4), 1)))


@pytest.mark.parametrize("page", FRAMEWORKS)
def test_a_job_goes_on_when_tune_now_keeps_its_dataloader(run, page):
    script = documented(page, 1, 6, save_every=6 if page == "lightning" else 3)
    first = run(script, 1, kill_at=7)
    assert_two_epochs(samples_of(first, run(keeping_its_dataloader(script), 1)))


@pytest.mark.parametrize("page", FRAMEWORKS)
def test_an_epoch_that_ppas_loader_began_is_finished_when_tune_keeps_its_dataloader(run, page):
    script = documented(page, 2).replace(*OWN_DATALOADER)
    kept = keeping_its_dataloader(script)
    jobs = [run(text, 2, kill_at) for text, kill_at in [(script, 5), (kept, 5), (kept, None)]]
    assert 0 < len(samples_of(jobs[0])) < SAMPLES
    assert_two_epochs(samples_of(*jobs))


@pytest.mark.parametrize("page", ["trainer", "accelerate"])
def test_batches_that_a_dataloader_gave_are_not_skipped_in_another_order(run, page):
    script = documented(page).replace(*OWN_DATALOADER)
    run(keeping_its_dataloader(script), 1, kill_at=5)
    assert "Finish that epoch with the DataLoader" in run(script, 1, fails=True)


def test_trainers_own_order_goes_on_in_ppas_loader(run, tmp_path):
    script = documented("trainer", batch_size=4)
    theirs = run(keeping_its_dataloader(script), 1)
    shutil.rmtree(tmp_path / "checkpoints")
    jobs = run(keeping_its_dataloader(script), 1, kill_at=5), run(script, 1)
    assert samples_of(*jobs) == samples_of(theirs)


def test_an_epoch_that_ppa_can_no_longer_finish_is_refused(run):
    run(script := documented("lightning"), 1, kill_at=5)
    own = "class DataLoader(DataLoader):\n    def __iter__(self): return super().__iter__()\n"
    script = keeping_its_dataloader(script).replace("\nBATCH_SIZE, ", f"\n{own}BATCH_SIZE, ")
    assert "would lose and repeat samples of that epoch" in run(script, 1, fails=True)


def test_lightning_resumes_a_loader_that_a_schedule_has_had_set_up_early(run):
    early = "self.trainer.estimated_stepping_batches\n        return torch.optim"
    script = documented("lightning", change=("return torch.optim", early))
    assert_two_epochs(samples_of(run(script, 1, kill_at=5), run(script, 1)))


def test_trainer_refuses_a_resume_that_would_end_before_max_steps(run):
    change = ("num_train_epochs=EPOCHS", "max_steps=6")
    run(documented("trainer", batch_size=9, change=change), 1, kill_at=9)
    output = run(documented("trainer", batch_size=1, change=change), 1, fails=True)
    assert "Raise gradient_accumulation_steps" in output


NUMBERS = """
import accelerate, pytest, torch, ppa
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

def loader_of(original, **options):
    return ppa.Loader(ppa.from_torch(original, quiet=True), workers=0, **options)

def flat(batches):
    return [number for batch in batches for number in batch.tolist()]
"""

GATHERING = """
accelerator = Accelerator()

def gathered(loader):
    return flat(map(accelerator.gather_for_metrics, loader))

for count in (1, 12, 13, 19, 23):
    numbers = list(range(count))
    for sampler in (None, numbers[::-1], DistributedSampler(numbers, shuffle=False)):
        original = DataLoader(numbers, 4, sampler=sampler)
        expected = sampler if isinstance(sampler, list) else numbers
        assert gathered(accelerator.prepare(loader_of(original, world_size=3))) == expected

# The ranks' generators differ, and accelerate would have made them alike.
sampler = WeightedRandomSampler([1] * 23, 23, replacement=False)
loader = loader_of(accelerator.prepare(DataLoader(numbers, 4, sampler=sampler)))
first, second = gathered(loader), gathered(loader)
assert sorted(first) == sorted(second) == numbers and first != second

def prepared(size, **options):
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**options))
    return accelerator.prepare(accelerator.prepare(loader_of(DataLoader(numbers, size))))

rank = accelerator.process_index
assert next(iter(prepared(6, split_batches=True))).tolist() == [2 * rank, 2 * rank + 1]
assert gathered(prepared(4, dispatch_batches=True)) == numbers
assert sorted(accelerate.utils.gather_object(flat(prepared(4, even_batches=False)))) == numbers
with pytest.raises(ValueError, match="multiple of the number of processes"):
    prepared(4, split_batches=True)

from transformers import Trainer, TrainingArguments

class Echo(torch.nn.Linear):
    def forward(self, number):
        return {"logits": number}

class Predicting(Trainer):
    def get_test_dataloader(self, dataset):
        return loader_of(DataLoader(dataset, 4))

trainer = Predicting(Echo(1, 1), TrainingArguments("out", use_cpu=True))
assert trainer.predict([{"number": it} for it in range(19)]).predictions.tolist() == numbers[:19]
"""


def test_gathered_results_have_each_sample_once_and_in_order(run):
    run(NUMBERS + GATHERING, 3)


ONE_PROCESS = """
numbers = list(range(10))

def start():
    accelerator = Accelerator()
    original = DataLoader(numbers, 3, sampler=DistributedSampler(numbers, 1, 0))
    return accelerator, accelerator.prepare(loader_of(original))

accelerator, loader = start()
epochs = [flat(loader), flat(loader)]
assert epochs[0] != epochs[1]

# Without a state, as from a checkpoint that a DataLoader's run wrote.
_, loader = start()
assert len(rest := skip_first_batches(loader, 1)) == 3
assert [flat(rest), flat(loader)] == [epochs[0][3:], epochs[1]]

accelerator, loader = start()
for number, _ in enumerate(loader):
    accelerator.save_state(f"after{number + 1}")
within = [(2, None, epochs[0][6:]), (2, 2, epochs[0][6:])]
for taken, skipped, expected in [*within, (4, None, epochs[1]), (4, 0, epochs[1]), (4, 4, [])]:
    accelerator, loader = start()
    accelerator.load_state(f"after{taken}")
    assert flat(loader if skipped is None else skip_first_batches(loader, skipped)) == expected

accelerator = Accelerator()
loader = accelerator.prepare(loader_of(DataLoader(numbers[:5], 3)))
with pytest.raises(ppa.InputError, match="ppa_loader_0_0.json: .* with samples=10"):
    accelerator.load_state("after2")

accelerator.state.device = torch.device("meta")
assert next(iter(accelerator.prepare(loader_of(DataLoader(numbers))))).is_meta
assert isinstance(skip_first_batches(accelerator.prepare(DataLoader(numbers)), 1), DataLoader)
"""


def test_accelerate_skips_restores_and_moves_batches(run):
    run(NUMBERS + ONE_PROCESS, 1)


FILTERED = """
def with_images(batch):
    return torch.zeros(len(batch["label"]), 3, 32, 32), batch["label"]

pipeline = ppa.Pipeline(
    source={"path": "photos", "labels": "folders"}, stages=[ppa.Python(bool, kind="filter")]
)
BATCH_SIZE, """


@pytest.mark.parametrize("page", ["lightning", "accelerate"])
def test_a_loader_without_a_length_loses_no_batch_that_was_fetched_ahead(run, page):
    tuned = 'ppa.tune(DataLoader(dataset, BATCH_SIZE, shuffle=True), store="store")'
    script = documented(page, change=(tuned, "ppa.Loader(pipeline, batch_size=4, workers=0)"))
    script = script.replace("\nBATCH_SIZE, ", FILTERED)
    script = script.replace("labels = batch", "labels = with_images(batch)")
    script = re.sub(r"in (accelerator.skip.*):", r"in map(with_images, \1):", script)
    jobs = [run(script, 1, kill_at) for kill_at in (5, None)]
    assert_two_epochs(samples_of(*jobs))


def test_lightning_on_one_device_gives_every_sample_within_a_larger_job(run):
    script = documented("lightning", change=("callbacks=[saving]", "enable_checkpointing=False"))
    for log in run(script.replace(', ckpt_path="last"', ""), 2):
        assert Counter(samples_of([log])) == Counter(EVERY * 2)


VALIDATING = """
    def validation_step(self, batch):
        print(self.current_epoch, *batch[1].tolist(), file=validated, flush=True)

    def configure_optimizers"""


def test_pytorch_lightning_takes_loaders_in_fit_and_validates_after_a_changed_epoch(run, tmp_path):
    def script(ranks, batch_size):
        loaders = "*(ppa.tune(DataLoader(dataset, BATCH_SIZE, it), None) for it in (True, False))"
        text = documented(
            "lightning", ranks, batch_size, change=("Model(),", f"Model(), {loaders},")
        )
        text = text.replace("import lightning", "import pytorch_lightning as lightning")
        text = text.replace("lightning.pytorch", "pytorch_lightning").replace(
            "def train_d", "def _"
        )
        text = text.replace("logger=False", "logger=False, num_sanity_val_steps=0")
        text = text.replace("\n    def configure_optimizers", VALIDATING)
        return f"validated = open('validated', 'a')\n{text}"

    assert_two_epochs(samples_of(run(script(1, 2), 1, kill_at=7), run(script(2, 4), 2)))
    lines = [list(map(int, it.split())) for it in (tmp_path / "validated").read_text().splitlines()]
    for epoch in (0, 1):
        assert sorted(it for line in lines if line[0] == epoch for it in line[1:]) == EVERY


LATE_IMPORT = """
import sys, ppa
loader = ppa.Loader(ppa.Pipeline(source={"path": sys.argv[1]}, stages=[]), batch_size=20)
assert len(list(loader)) == 2
assert not {"accelerate", "lightning", "pytorch_lightning", "transformers"} & set(sys.modules)
from accelerate import Accelerator, skip_first_batches
accelerator = Accelerator(cpu=True)
rest = skip_first_batches(accelerator.prepare(loader), 1)
assert [accelerator.gradient_state.end_of_dataloader for _ in rest] == [True]
"""


def test_no_framework_is_imported_and_one_that_is_imported_later_works(photos):
    subprocess.run([sys.executable, "-c", LATE_IMPORT, photos], check=True, timeout=240)

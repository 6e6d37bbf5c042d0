"""The loss with its own gradient, the optimizer, and the weights that a training starts from."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from recipec.runtime.messages import Sampling
from recipec.tools.train import loss, optimizer
from recipec.tools.train.batches import Batches, Layout
from recipec.tools.train.design import MARKOV_IN, MARKOV_OUT, new_designs
from recipec.tools.train.drafter import Drafts
from recipec.tools.train.store import Answer, Store
from recipec.tools.train.target import Ends, Target
from recipec.tools.train.trainer import Trainer
from tests.support.drafters import layouts
from tests.support.training import CPU

RUNS, ANCHORS, DRAFTS = 2, 3, 4
SPAN = ANCHORS + DRAFTS - 1
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("share", [0.0, 0.9])
def test_the_loss_has_the_gradient_that_autograd_finds(share):
    head, p = torch.randn(11, 6), torch.randn(RUNS, SPAN, 11).softmax(2)
    shapes = [(RUNS, ANCHORS, DRAFTS, *rest) for rest in ([6], [5], [])] + [(13, 5)]  # two rows are padding
    drafts = Drafts(*(torch.randn(shape, requires_grad=True) for shape in shapes))
    sharpness, known = torch.tensor([1.0, 2.0]), torch.arange(SPAN) < torch.tensor([[SPAN], [2]])
    found = loss.loss_of(drafts, head, p, sharpness, known, torch.tensor(share))

    logits = (drafts.hidden @ head.T + drafts.markov @ drafts.markov_out[:11].T) * sharpness.view(-1, 1, 1, 1)
    p = p.unfold(1, DRAFTS, 1).mT
    distance = (logits.softmax(3) - p).abs().sum(3)
    accepted = 1 - distance.detach() / 2
    losses = share * distance - (1 - share) * (p * logits.log_softmax(3)).sum(3)
    losses += F.binary_cross_entropy_with_logits(drafts.confidences, accepted, reduction="none")
    weights = F.pad((0.3 + 0.7 * accepted).cumprod(2), (1, -1), value=1) * known.unfold(1, DRAFTS, 1)
    expected = (losses * weights).sum() / weights.sum()
    torch.testing.assert_close(*((own, *torch.autograd.grad(own, drafts)) for own in (found, expected)))


def test_muon_steps_along_orthogonal_strips_of_adams_size(monkeypatch):
    monkeypatch.setattr(optimizer, "_MOST_ROWS", 16)
    shapes = {MARKOV_IN: (9, 4), MARKOV_OUT: (9, 4), "norm": (4,), "wide": (12, 48), "tall": (48, 24)}
    weights = {name: torch.zeros(shape, requires_grad=True) for name, shape in shapes.items()}
    for own in weights.values():
        own.grad = torch.randn_like(own) * torch.rand(len(own)).view(-1, *[1] * (own.dim() - 1)).add(0.1)
    gradients, stepper = (
        {name: own.grad.clone() for name, own in weights.items()},
        optimizer.Optimizer(weights, torch.float32),
    )
    stepper.rate.fill_(0.5)
    stepper.step()
    torch.testing.assert_close(weights["norm"], -0.5 * gradients["norm"].sign())
    for name, part in [("wide", np.s_[:]), ("tall", np.s_[:, :12]), ("tall", np.s_[:, 12:])]:
        left, _, right = torch.linalg.svd(gradients[name][part], full_matrices=False)
        step, exact = weights[name][part].detach(), -0.5 * 0.2 * 48**0.5 * left @ right
        assert (step - exact).norm() < 0.3 * exact.norm()


def trainer_of(folder, device):
    """For a text in which each token is the one before and 7, and whose rows say so."""
    design = new_designs(Target.open(str(layouts.TARGET), [], CPU))[0]
    table = torch.randn(40, design.target.hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    if not (store := Store(folder / "store", design.columns)).answers:
        tokens = [7 * index % 40 for index in range(150)]
        store.add(Answer(tokens, 5, greedy=True), table[tokens[1:]].repeat(1, design.columns // table.shape[1]))
    ends = Ends(table, table, None, 40)
    return (
        Trainer(design, ends, (store, store), Sampling(), torch.device(device), 2**31, folder / "saved", None),
        store,
        ends,
    )


@pytest.mark.slow
@pytest.mark.gpu_tier("cuda")
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_trainer_learns_a_cycle_and_resumes_as_if_it_had_not_stopped(tmp_path, device):
    trainer = trainer_of(tmp_path, device)[0]
    for _ in range(100):
        trainer.step(0)
    trainer.recent_loss()
    trainer.save()
    resumed = trainer_of(tmp_path, device)[0]
    for own in (trainer, resumed):
        for _ in range(12):  # on a GPU, only one of them replays graphs from the start
            own.step(0.5)
    assert trainer.acceptance().greedy > 7
    assert resumed.recent_loss() == pytest.approx(trainer.recent_loss(), rel=0.05 if device == "cuda" else 0)


def test_the_first_drafts_of_a_new_drafter_do_not_depend_on_the_later_rows(tmp_path):
    trainer, store, ends = trainer_of(tmp_path, "cpu")
    drafter = trainer.drafter
    with torch.no_grad():
        for own in drafter.weights.values():
            own.add_(torch.randn_like(own) / 10)
        batches = Batches(store, drafter.design, ends.embedding, Layout(2, 8, None), torch.device("cpu"))
        few, whole = (drafter.logits(drafter(batches.random(count, np.random.default_rng(0)))) for count in (4, 7))
    torch.testing.assert_close(few, whole[:, :, :4], atol=1e-4, rtol=1e-4)

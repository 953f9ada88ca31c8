"""The CRF, against exhaustive search and against pytorch-crf."""

import itertools

import pytest
import torch
import torchcrf

from rondel.data.text.spans import Scheme, Span
from rondel.tasks.shared.batches import live_steps
from rondel.tasks.shared.labels import IGNORED, ClassCounts
from rondel.tasks.tag.crf import Crf

LENGTHS = torch.tensor([4, 1, 0, 3, 2])


def random_crf(rule):
    scheme = Scheme(rule)
    spans = [Span(0, 1, "A"), Span(1, 4, "A"), Span(5, 6, "B"), Span(6, 7, "B"), Span(7, 10, "B")]
    names = sorted(set(scheme.tags(spans[: 2 if rule == "BIOES" else 5], 10)))
    torch.manual_seed(0)
    crf = Crf(ClassCounts(names, [1] * len(names)), scheme, weighted=False).double()
    torch.nn.init.normal_(crf.transitions)
    return crf, scheme, names, 2 * torch.randn(4, len(LENGTHS), len(names), dtype=torch.float64)


def all_paths(crf, scheme, names, scores):
    """The well-formed ones, and the log probability of each."""
    paths = [
        path
        for path in itertools.product(range(len(names)), repeat=len(scores))
        if (tags := [names[n] for n in path]) == scheme.tags(scheme.spans(tags), len(path))
    ]
    totals = [
        scores[range(len(path)), path].sum() + crf.transitions[[-1, *path], [*path, -1]].sum()
        for path in paths
    ]
    return torch.tensor(paths), torch.stack(totals).log_softmax(0)


@pytest.mark.parametrize("rule", ["IO", "IOB1", "IOB2", "IOE1", "IOE2", "BIOES"])
@pytest.mark.parametrize("unlabelled", [False, True])
def test_it_equals_exhaustive_search(rule, unlabelled):
    crf, scheme, names, scores = random_crf(rule)
    scores.requires_grad_()
    targets, expected = torch.full((4, len(LENGTHS)), IGNORED), 0
    rows = [(row, scores[:n, row].detach()) for row, n in enumerate(LENGTHS.tolist())]
    with torch.no_grad():
        decoded = list(crf.decoded(iter(rows)))
    assert len(decoded) == len(rows)
    for row, logs, path in decoded:
        if not (length := int(LENGTHS[row])):
            assert path == []
            continue
        paths, chances = all_paths(crf, scheme, names, scores[:length, row])
        assert path == paths[chances.argmax()].tolist()
        steps = torch.nn.functional.one_hot(paths, len(names))
        torch.testing.assert_close(logs.exp(), (chances.exp()[:, None, None] * steps).sum(0))
        known = [step for step in range(length) if not unlabelled or (step + row) % 2]
        targets[known, row] = paths[len(paths) // 2, known]
        expected -= chances[(paths[:, known] == targets[known, row]).all(1)].logsumexp(0)
    loss, leaves = crf.loss(scores, targets, LENGTHS), [scores, crf.transitions]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(own, leaves) for own in (loss, expected)))


@pytest.mark.parametrize("scale", [1, 300])
def test_it_equals_pytorch_crf_on_long_sentences(scale):
    crf, _, names, _ = random_crf("mixed")
    theirs = torchcrf.CRF(len(names)).double()
    theirs.transitions.data = crf.transitions.data[:-1, :-1]
    theirs.start_transitions.data = crf.transitions.data[-1, :-1]
    theirs.end_transitions.data = crf.transitions.data[:-1, -1]
    lengths, tags = torch.tensor([500, 7, 120]), torch.randint(len(names), (500, 3))
    scores, live = scale * torch.randn(500, 3, len(names)).double(), live_steps(lengths, 500)
    loss = crf.loss(scores, tags.where(live, IGNORED), lengths)
    assert loss.item() == pytest.approx(-theirs(scores, tags, live).item(), rel=1e-6)
    paths = crf.best_paths(scores, lengths).T.tolist()
    assert [p[:n] for p, n in zip(paths, lengths, strict=True)] == theirs.decode(scores, live)


def test_labels_against_the_scheme_have_a_finite_loss():
    crf, _, names, scores = random_crf("IOB2")
    slip = torch.tensor([[names.index(tag)] for tag in ("O", "I-A", "I-B", "O")])
    assert 0 < crf.loss(scores[:, :1], slip, LENGTHS[:1]) < 100

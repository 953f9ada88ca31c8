import abc
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import rondel

X = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.GRU(3, 3)
        self.parts = nn.ModuleDict({"list": nn.ModuleList([shared, nn.LSTM(3, 3, 2), shared])})
        self.last = nn.RNN(3, 3, nonlinearity="relu")
        self.last.weight_hh_l0 = self.last.weight_ih_l0
        self.last.bias_hh_l0.requires_grad_(False)

    def forward(self, x):
        for layer in (*self.parts["list"], self.last):
            x, _ = layer(x)
        return x


def test_a_model_trains_on_with_its_optimizer():
    models = [Nested()]
    models.append(copy.deepcopy(models[0]))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    parameters = list(models[0].parameters())
    assert rondel.accelerate(models[0]) is models[0]
    first, second, third = models[0].parts["list"]
    assert first is third and type(second) is rondel.LSTM and not isinstance(second, nn.LSTM)
    assert all(a is b for a, b in zip(parameters, models[0].parameters(), strict=True))
    for model, optimizer in zip(models, optimizers, strict=True):
        model(X).sum().backward()
        optimizer.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    assert type(rondel.restore(models[0]).last) is nn.RNN
    assert vars(models[0].last).keys() == vars(models[1].last).keys()
    torch.testing.assert_close(models[0](X), models[1](X))


def test_a_bare_layer_gets_a_replacement_with_its_hooks_and_mode():
    theirs, calls = nn.LSTM(3, 5, 2, dropout=0.5).eval(), []
    handle = theirs.register_forward_hook(lambda module, *_: calls.append(type(module)))
    ours = rondel.accelerate(theirs)
    assert ours.weight_hh_l1 is theirs.weight_hh_l1
    torch.testing.assert_close(ours(X), theirs(X))
    handle.remove()
    back = rondel.restore(ours)
    torch.testing.assert_close(back(X), ours(X))
    assert calls == [rondel.LSTM, nn.LSTM] and type(back) is nn.LSTM


def test_parametrised_and_pruned_layers():
    layer = parametrizations.weight_norm(nn.GRU(3, 5), "weight_hh_l0")
    model = nn.Sequential(prune.l1_unstructured(layer, "weight_ih_l0", 0.5))
    expected, keys = model(X), list(model.state_dict())
    assert isinstance(rondel.accelerate(model)[0], rondel.GRU)
    torch.testing.assert_close(model(X), expected)
    assert list(model.state_dict()) == keys
    assert isinstance(rondel.restore(model)[0], nn.GRU)
    torch.testing.assert_close(model(X), expected)
    parametrize.remove_parametrizations(rondel.accelerate(model)[0], "weight_hh_l0")
    assert type(model[0]) is rondel.GRU
    torch.testing.assert_close(model(X), expected)


class Biased(nn.LSTM):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.ones_(self.bias_hh_l0)


def test_a_subclass_keeps_its_methods():
    model = nn.Sequential(Biased(3, 5))
    expected = model(X)
    twin = pickle.loads(pickle.dumps(rondel.accelerate(model)))
    assert twin[0].explain(X).startswith("cpu")
    torch.testing.assert_close(twin(X), expected)
    twin[0].reset_parameters()
    assert twin[0].bias_hh_l0.eq(1).all()
    assert type(rondel.restore(model)[0]) is Biased


class Own(nn.GRU):
    def __init__(self):
        super().__init__(3, 5)
        self.layer_norm, self.skip, self.output_size = nn.LayerNorm(5), True, 5

    def forward(self, x):
        return self.layer_norm(super().forward(x)[0])


class Ragged(abc.ABC, nn.RNNBase):
    """As pytorch-forecasting's layers are built."""

    @abc.abstractmethod
    def nothing(self): ...

    def forward(self, x, hx=None, lengths=(4, 2)):
        y, state = super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths), hx)
        return y.data, state


class RaggedLSTM(Ragged, nn.LSTM):
    def nothing(self): ...


class Gated(nn.GRUCell):
    def forward(self, x):
        return 2 * super().forward(x[0])


@pytest.mark.parametrize("make", [Own, lambda: RaggedLSTM(3, 5, 2), lambda: Gated(3, 5)])
def test_a_subclass_that_calls_torchs_forward_gets_the_kernels(make):
    model = nn.Sequential(make())
    original, kind = copy.deepcopy(model), type(model[0])
    rondel.accelerate(rondel.accelerate(model))  # a warning would fail the test
    assert isinstance(model[0], kind)
    with torch.profiler.profile(acc_events=True) as profile:
        got = model(X)
    assert {"_Layer", "_Step"} & {event.name for event in profile.events()}
    torch.testing.assert_close(got, original(X))
    for each in (model, original):
        each(X)[0].square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, original)))
    for twin in (pickle.loads(pickle.dumps(model)), rondel.freeze(model), rondel.freeze(original)):
        torch.testing.assert_close(twin(X), original(X))
    assert type(rondel.restore(model)[0]) is kind
    assert vars(model[0]).keys() == vars(original[0]).keys()
    torch.testing.assert_close(model(X), original(X))


class Apart(nn.GRU):
    def forward(self, x):
        return x @ self.weight_ih_l0.T


def test_what_is_left_alone_is_named():
    model = nn.ModuleDict({"own": Apart(3, 5)})
    with pytest.warns(UserWarning) as caught:
        rondel.accelerate(model)
    own, nothing = (str(warning.message) for warning in caught)
    assert "'own' (Apart)" in own and "swapped nothing" in nothing
    assert type(model["own"]) is Apart and caught[0].filename == __file__


def test_restore_refuses_an_option_that_torch_lacks_and_changes_nothing():
    model = nn.ModuleList([rondel.GRU(3, 5), rondel.GRU(3, 5, layer_norm=True)])
    with pytest.raises(ValueError, match="'1': torch's layers have no layer_norm"):
        rondel.restore(model)
    assert type(model[0]) is rondel.GRU

"""docs/recipes.md, with and without rondel. `make test-recipes` installs its libraries."""

import collections
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import rondel
from rondel.backends.cpu import native

pytestmark = [
    pytest.mark.skipif(os.environ.get("RONDEL_RECIPES") != "1", reason="needs RONDEL_RECIPES=1"),
    pytest.mark.filterwarnings("ignore", "error:rondel", "error::rondel.errors.RondelWarning"),
]

PAGE = Path(__file__).parents[2] / "docs/recipes.md"
PYTHON = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
SECTIONS = {
    section.partition("\n")[0]: "".join(PYTHON.findall(section))
    for section in PAGE.read_text("utf-8").split("\n## ")[1:]
}
EXPORT = "Export with a dynamic length"


@pytest.fixture
def calls(monkeypatch):
    """Counts the passes through the kernels, and the calls of torch's operator."""
    counts = collections.Counter()

    def count(owner, attribute, name):
        function = getattr(owner, attribute)

        def counted(*arguments, **options):
            counts[name] += 1
            return function(*arguments, **options)

        monkeypatch.setattr(owner, attribute, counted)

    count(native, "forward", "forward")
    count(native, "backward", "backward")
    count(torch.nn.LSTM, "forward", "torch")
    return counts


@pytest.fixture
def run(tmp_path_factory, monkeypatch):
    """Runs code as a module, where pickle finds its classes. Returns it, with its `losses`."""

    def run(code, accelerated=True):
        monkeypatch.chdir(tmp_path_factory.mktemp("recipe"))
        module, losses, backward = types.ModuleType("recipe"), [], torch.Tensor.backward
        monkeypatch.setitem(sys.modules, "recipe", module)

        def recorded(loss, *arguments, **options):
            losses.append(loss.item())
            backward(loss, *arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "backward", recorded)
            if not accelerated:
                patch.setattr(rondel, "accelerate", lambda model: model)
            torch.manual_seed(0)
            exec(compile(code, str(PAGE), "exec"), vars(module))
        module.losses = losses
        return module

    return run


@pytest.fixture
def trained_both_ways(run, calls):
    def compare(code, plain=None):
        theirs = run(plain or code, accelerated=False)
        assert set(calls) == {"torch"}
        calls.clear()
        ours = run(code)
        assert set(calls) == {"forward", "backward"}
        assert len(ours.losses) >= 4
        close(ours.losses, theirs.losses)
        calls.clear()
        return ours, theirs

    return compare


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=False)


def replaced(code, old, new):
    assert code.count(old) == 1
    return code.replace(old, new)


def test_every_example_has_a_test():
    assert list(SECTIONS) == [
        *("Darts", "neuralforecast", "pytorch-forecasting", "sb3-contrib", EXPORT),
        *("Optuna", "TensorBoard"),
    ]
    assert "".join(SECTIONS.values()) == "".join(PYTHON.findall(PAGE.read_text("utf-8")))


def test_darts(trained_both_ways, calls):
    ours, theirs = trained_both_ways(SECTIONS["Darts"])
    close(ours.forecast.values(), theirs.forecast.values())
    close(ours.loaded.predict(6).values(), theirs.forecast.values())
    assert set(calls) == {"forward"}


def test_darts_with_float64_does_not_reach_the_kernels(run, calls):
    run(replaced(SECTIONS["Darts"], "np.float32", "np.float64"))
    assert not calls["forward"]


def test_neuralforecast(trained_both_ways, calls):
    ours, theirs = trained_both_ways(SECTIONS["neuralforecast"])
    close(ours.forecast["LSTM"], theirs.forecast["LSTM"])
    close(ours.loaded.predict()["LSTM"], theirs.forecast["LSTM"])
    assert set(calls) == {"forward"}
    assert type(ours.NeuralForecast.load("forecaster").models[0].hist_encoder) is torch.nn.LSTM


@pytest.mark.parametrize("kind", ["DeepAR", "TemporalFusionTransformer"])
def test_pytorch_forecasting(trained_both_ways, calls, kind):
    both = "(DeepAR, TemporalFusionTransformer)"
    ours, theirs = trained_both_ways(replaced(SECTIONS["pytorch-forecasting"], both, f"[{kind}]"))
    close(ours.forecast, theirs.forecast)

    plain = ours.kind.load_from_checkpoint(f"{kind}.ckpt")
    torch.testing.assert_close(plain.state_dict(), ours.model.state_dict(), rtol=0, atol=0)
    plain.predict(ours.data, trainer_kwargs={"accelerator": "cpu"})
    assert set(calls) == {"torch"}

    calls.clear()
    trainer = ours.Trainer(max_epochs=3, accelerator="cpu")
    batches = ours.data.to_dataloader(batch_size=64)
    trainer.fit(ours.loaded, batches, ckpt_path=f"{kind}.ckpt", weights_only=False)
    assert trainer.global_step == ours.trainer.global_step * 3 // 2
    assert set(calls) == {"forward", "backward"}


def test_sb3_contrib(trained_both_ways, calls):
    code = SECTIONS["sb3-contrib"]
    ours, theirs = trained_both_ways(code, replaced(code, "PPO(Policy", "PPO(MlpLstmPolicy"))
    assert ours.agent.rollout_buffer.episode_starts.sum() > 1
    close(ours.agent.rollout_buffer.values, theirs.agent.rollout_buffer.values)

    observation = np.ones(4, np.float32)
    state = ours.loaded.predict(observation)[1]
    assert set(calls) == {"forward"}
    close(state, theirs.agent.predict(observation)[1])

    lstm, starts = ours.loaded.policy.lstm_actor, (torch.rand(30) < 0.3).float()
    given = torch.randn(30, 4), tuple(torch.randn(2, 1, 3, lstm.hidden_size)), starts, lstm
    torch.testing.assert_close(
        ours.Policy._process_sequence(*given), ours.MlpLstmPolicy._process_sequence(*given)
    )


def test_exports_take_another_length(run, calls):
    ours = run(SECTIONS[EXPORT])
    calls.clear()
    ours.program.module()(ours.longer)
    assert calls == {"forward": 1}
    expected = rondel.restore(ours.model)(ours.longer).detach()
    close(ours.from_program.detach(), expected)
    close(ours.from_onnx, expected)


def without_rondel(code, folder):
    """In a fresh process, as an export of nn.LSTM changes how the next one goes."""
    code = replaced(code, "rondel.accelerate(Tagger().eval())", "Tagger().eval()")
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_torchs_lstm_does_not_export_a_dynamic_length(tmp_path):
    result = without_rondel(SECTIONS[EXPORT], tmp_path)
    assert result.returncode and "Constraints violated (steps)" in result.stderr
    assert "constant (20)" in result.stderr


def test_torchs_lstm_gives_onnx_of_one_length(tmp_path):
    code = re.sub(r"^(from_)?program = .*", "", SECTIONS[EXPORT], flags=re.M)
    result = without_rondel(code, tmp_path)
    assert result.returncode and re.search(r"ONNXRuntimeError.*Reshape.*33.*20", result.stderr)


WAYS_ROUND = """
from torch.export._patches import register_lstm_while_loop_decomposition

with register_lstm_while_loop_decomposition():
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
torch.testing.assert_close(program.module()(longer), model(longer))

axes = {"x": {0: "steps"}}
torch.onnx.export(model, (example,), "a.onnx", dynamo=False, input_names=["x"], dynamic_axes=axes)
(y,) = onnxruntime.InferenceSession("a.onnx").run(None, {"x": longer.numpy()})
torch.testing.assert_close(torch.tensor(y), model(longer))
"""


def test_torchs_own_ways_round(tmp_path):
    result = without_rondel(SECTIONS[EXPORT].partition("program = ")[0] + WAYS_ROUND, tmp_path)
    assert result.returncode == 0, result.stderr


def test_optuna_prunes_trials_early(run):
    study = run(SECTIONS["Optuna"]).study
    whole = list(study.best_trial.intermediate_values)
    pruned = [trial for trial in study.trials if trial.state.name == "PRUNED"]
    assert {trial.state.name for trial in study.trials} == {"PRUNED", "COMPLETE"}
    assert min(len(trial.intermediate_values) for trial in pruned) < len(whole) / 2
    assert all(set(trial.intermediate_values) <= set(whole) for trial in study.trials)
    assert study.best_value < 0.1


def test_tensorboard_reads_the_history_back(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    history = run(SECTIONS["TensorBoard"]).model.history
    events = EventAccumulator("runs/first").Reload()
    assert set(events.Tags()["scalars"]) == history[0].keys() - {"step"} and len(history) > 2
    found = [(event.step, event.value) for event in events.Scalars("valid_loss")]
    close(found, [(line["step"], line["valid_loss"]) for line in history])

"""A step with a side effect runs as the loop, and one without fuses, however it is written."""

import array
import collections
import contextlib
import dataclasses
import enum
import functools
import gc
import importlib
import io
import itertools
import logging
import random
import signal
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from custom_cells import Step, assert_equals_the_loop
from torch import nn
from torch.nn.utils import parametrize
from torchscript import needs_torchscript

import rondel
from rondel.nn.custom_cells.program_cell import as_program, storable_copy
from rondel.tracing import tracer

X, H = torch.randn(7, 4, 3), torch.randn(4, 3)


class Counter:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0

    @property
    def next(self):
        self.count += 1
        return self.count


def closure():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def world():
    """Things for a step to change."""
    names = {"count": 0}
    exec("def advance():\n global count\n count += 1\n return count", names)
    return types.SimpleNamespace(
        **{"python": random.Random(0), "numpy": np.random.default_rng(0), "closure": closure()},
        **{"legacy": np.random.RandomState(0), "torch": torch.Generator().manual_seed(0)},
        **{"counter": Counter(), "globals": names["advance"], "cls": type("Held", (), {"n": 0})},
        **{"list": [0], "dict": {"n": 0}, "set": set(), "deque": collections.deque([0, 1, 2])},
        **{"default": collections.defaultdict(int), "nested": {"a": [{"b": [[0]]}]}},
        **{"array": np.zeros(3), "typed": array.array("i", [0]), "bytes": bytearray()},
        **{"count": itertools.count(), "iterators": [itertools.count()], "file": io.StringIO()},
        **{"generator": (k * k for k in itertools.count()), "tensor": torch.zeros(2, 3)},
        **{"module": nn.Identity(), "n": 0, "memoised": functools.cache(lambda: [])},
    )


def statement(code):
    """A function of the world that runs the statements, and returns the last expression."""
    *statements, last = code.split("; ")
    modules = ["copy", "math", "operator", "os", "time"]
    names = globals() | {name: importlib.import_module(name) for name in modules}
    exec(
        "def effect(w):\n" + "".join(f" {line}\n" for line in statements) + f" return {last}", names
    )
    return names["effect"]


EFFECTS = [
    "w.python.random()",
    "w.python.gauss(0, 1)",
    "w.python.random() < 0",
    "w.numpy.random()",
    "w.numpy.normal(size=3)[0]",
    "w.legacy.rand()",
    "random.random()",
    "np.random.rand()",
    "float(torch.rand((), generator=w.torch))",
    "torch.manual_seed(1); 0",
    "functools.partial(w.python.uniform, 0, 1)()",
    "sum(map(w.numpy.random, [None]))",
    "next(iter(w.python.random, None))",
    "max([None], key=w.legacy.random_sample) or 0",
    "w.closure()",
    "w.globals()",
    "w.counter.next",
    "w.n += 1; w.n",
    "w.cls.n += 1; w.cls.n",
    "setattr(w, 'n', w.n + 1); w.n",
    "object.__setattr__(w.counter, 'count', w.counter.count + 1); w.counter.count",
    "vars(w)['n'] += 1; w.n",
    "w.__dict__.update(n=w.n + 1); w.n",
    "w.counter.__init__(); 0",
    "w.list.append(1); len(w.list)",
    "list.append(w.list, 1); len(w.list)",
    "w.list.append(*[1]); len(w.list)",
    "add = w.list.append; add(1); len(w.list)",
    "alias = w.list; alias += [1]; len(alias)",
    "w.list[:0] = [1]; len(w.list)",
    "[w.list][0][0] += 1; w.list[0]",
    "operator.setitem(w.list, 0, w.list[0] + 1); w.list[0]",
    "list(map(w.list.append, [1])); len(w.list)",
    "w.dict['n'] += 1; w.dict['n']",
    "w.dict.setdefault(len(w.dict), 0); len(w.dict)",
    "w.set.add(len(w.set)); len(w.set)",
    "w.deque.rotate(); w.deque[0]",
    "w.default[len(w.default)]; len(w.default)",
    "copy.copy(w.nested)['a'][0]['b'][0][0] += 1; w.nested['a'][0]['b'][0][0]",
    "w.array[0] += 1; w.array[0]",
    "view = w.array[1:]; view += 1; view[0]",
    "w.array.flat[0] = w.array[0] + 1; w.array[0]",
    "np.add(w.array, 1, w.array)[0]",
    "np.cumsum(w.array + 1, out=w.array)[2]",
    "np.copyto(w.array, w.array + 1); w.array[0]",
    "w.array.fill(w.array[0] + 1); w.array[0]",
    "torch.as_tensor(w.array).add_(1); w.array[0]",
    "torch.from_numpy(w.array)[0] += 1; w.array[0]",
    "w.tensor.numpy()[0] += 1; w.tensor[0, 0]",
    "w.tensor.t_(); len(w.tensor)",
    "w.tensor.n = getattr(w.tensor, 'n', 0) + 1; w.tensor.n",
    "w.typed[0] += 1; w.typed[0]",
    "w.bytes += b'a'; len(w.bytes)",
    "next(w.count)",
    "w.count.__next__()",
    "next(w.generator)",
    "for k in w.count: break; k",
    "next(zip(*w.iterators))[0]",
    "sum(map(next, w.iterators))",
    "sum(itertools.islice(w.count, 2))",
    "w.file.write('a'); len(w.file.getvalue())",
    "print('a'); 0",
    "w.module.train(not w.module.training); w.module.training",
    "w.module.register_buffer(f'b{len(w.module._buffers)}', None); len(w.module._buffers)",
    "try: w.list.append(1)\n except BaseException: w.list.append(2); len(w.list)",
    "w.memoised().append(1); len(w.memoised())",
    "time.time() < 0",
    "len(os.urandom(1))",
]


def run_twice(run, code, capsys):
    """Everything that shows of two calls: results, output, and the world's answers after them."""
    effect, w = statement(code), world()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    cell = Step(lambda s, x, h: h / 2 + x * float(effect(w)))
    finals = [run(cell), run(cell)]
    draws = w.python.random(), w.numpy.random(), w.legacy.rand(), random.random(), np.random.rand()
    return finals, [float(effect(w)), *draws, torch.rand(()).item()], capsys.readouterr().out


def loop(cell, *constants, x=X, h=H):
    for frame in x:
        h = cell(frame, h, *constants)
    return h


@pytest.mark.parametrize("code", EFFECTS)
def test_a_side_effect_happens_as_in_the_loop(code, capsys):
    with pytest.warns(rondel.RondelWarning, match="cannot be fused"):
        found = run_twice(lambda cell: rondel.Recurrent(cell)(X, H)[1], code, capsys)
    expected = run_twice(loop, code, capsys)
    torch.testing.assert_close(found[0], expected[0])
    assert found[1:] == expected[1:]


@pytest.mark.filterwarnings("ignore::rondel.RondelWarning")
@pytest.mark.parametrize("code", EFFECTS)
def test_a_side_effect_that_is_switched_on_after_the_trace(code, capsys):
    def run(call):
        effect, w = statement(code), world()
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        # Both paths call the same torch functions, with the same numbers.
        cell = Step(lambda s, x, h: (s.on and effect(w), h / 2 + x)[1], on=False)
        layer = rondel.Recurrent(cell)
        assert layer.explain(X, H).startswith("cpu")
        cell.on = True
        call(layer)
        return float(effect(w)), w.python.random(), w.numpy.random(), capsys.readouterr().out

    assert run(lambda layer: layer(X, H)) == run(lambda layer: loop(layer.cell))


def test_scheduled_sampling_whose_probability_is_raised():
    def step(s, x, h):
        return h / 2 + (h if s.p and s.rng.random() < s.p else x)

    cell, twin = (Step(step, p=0.0, rng=np.random.default_rng(1)) for _ in range(2))
    layer = rondel.Recurrent(cell)
    torch.testing.assert_close(layer(X, H)[1], loop(twin))
    cell.p = twin.p = 0.3
    with pytest.warns(match=r"Generator.random \(test_side_effects.py, line"):
        for _ in range(5):
            torch.testing.assert_close(layer(X, H)[1], loop(twin))


@pytest.mark.filterwarnings("ignore::rondel.RondelWarning")
@pytest.mark.parametrize("mode", ["auto", "reference", "autocast", "stacked"])
def test_containers_that_are_passed_are_the_callers_own(mode):
    def step(s, x, h, losses, held):
        held["line"].append(x.float())
        losses.append((new := (h @ s.w + held["line"].pop(0)).float().tanh()).square().mean())
        return new

    def constants():
        dtype = torch.bfloat16 if mode == "autocast" else torch.float32
        return [], collections.defaultdict(list, line=[H.to(dtype), -H.to(dtype)])

    cell, x, ours, theirs = Step(step, w=(3, 3)), torch.randn(100, 4, 3), constants(), constants()
    with (
        rondel.backend("reference" if mode == "reference" else "auto"),
        torch.autocast("cpu", enabled=mode == "autocast"),
    ):
        if mode == "stacked":
            final = rondel.Stacked(lambda *_: cell, 3, 3)(x, H[None], *ours)[1][0]
        else:
            final = rondel.Recurrent(cell)(x, H, *ours)[1]
        torch.testing.assert_close((final, ours), (loop(cell, *theirs, x=x), theirs))
    assert len(ours[0]) == 100
    torch.testing.assert_close(*(torch.autograd.grad(sum(c[0]), cell.w) for c in (ours, theirs)))


def test_a_dict_that_is_passed_may_gain_a_key():
    def step(s, x, h, tally):
        tally["steps"] = tally.get("steps", 0) + 1
        return h + x * tally["steps"]

    with pytest.warns(match="changes a dict"):
        final = rondel.Recurrent(Step(step))(X, H, tally := {})[1]
    torch.testing.assert_close(final, loop(Step(step), {}))
    assert tally == {"steps": len(X)}


def test_explain_and_a_strict_refusal_change_nothing():
    log = []
    layer = rondel.Recurrent(Step(lambda s, x, h, log: (log.append(h), h + x)[1]), strict=True)
    assert "changes a list that it did not make" in layer.explain(X, H, log)
    with pytest.raises(rondel.RondelError, match="changes a list"):
        layer(X, H, log)
    assert not log


def test_a_side_effect_in_a_backward():
    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            seen.append(g)
            return g

    seen, layer = [], rondel.Recurrent(Step(lambda s, x, h: Noting.apply(h * s.w) + x, w=(3,)))
    with pytest.warns(match="changes a list"):
        layer(X, H)[1].sum().backward()
    assert len(seen) == len(X)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x, h):
        self.count += 1
        return h + x * self.count


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@needs_torchscript
def test_side_effects_of_torchscript():
    cell = torch.jit.script(Counting())
    with pytest.warns(match="TorchScript sets an attribute"):
        torch.testing.assert_close(rondel.Recurrent(cell)(X, H)[1], loop(Counting()))
    assert cell.count == len(X)


def test_side_effects_of_custom_operators():
    calls = []

    @torch.library.custom_op("rondel_tests::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    with torch.no_grad(), pytest.warns(match="cannot be fused"):
        rondel.Recurrent(Step(lambda s, x, h: h + torch.ops.rondel_tests.noted(x)))(X, H)
    assert len(calls) == len(X)


@dataclasses.dataclass
class Gates:
    keep: object
    others: list = dataclasses.field(default_factory=list)


Pair = collections.namedtuple("Pair", "a b")
Mode = enum.Enum("Mode", "ON OFF")
LOCK, LOGGER = threading.Lock(), logging.getLogger("cells")


@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1


@contextlib.contextmanager
def doubled(x):
    yield 2 * x


PURE = [
    "parts = []; parts.append(1); parts += [2]; parts[0] = 3; parts.sort(key=abs); sum(parts)",
    "d = dict(w.dict); d['n'] += 1; d.update(m=2); del d['m']; d.pop('n')",
    "d = collections.OrderedDict(a=1); d.move_to_end('a'); d.get('a') + len(w.dict.items())",
    "(lambda **options: options.pop('a'))(a=2)",
    "closure()() + Counter().next",
    "g = Gates(1); g.keep += 1; g.others.append(2); dataclasses.replace(g, keep=3).keep",
    "Pair(1, 2)._replace(a=3).a + Mode.ON.value + Mode(2).value",
    "len(copy.deepcopy(w.nested)) + len(f'{w.n:3d}'.strip().split())",
    "sum(a * b for a, b in zip(range(3), reversed([1, 2, 3])))",
    "functools.reduce(operator.mul, map(float, itertools.chain([1], (2, 3))))",
    "max(w.deque, key=lambda k: -k) + sorted({2, 1})[0] + operator.itemgetter(0)(w.list)",
    "math.sqrt(2) * np.sqrt(3) * np.pi / np.prod([2, 3]) + np.float32(1) + int(np.ceil(0.5))",
    "a = np.ones(3) + w.array; a[1:] *= 2; a += np.arange(3); np.linspace(0, 1, 3) @ a + a.mean()",
    "factorial(4)",
    "d = collections.defaultdict(list); d[1].append(2); c = copy.copy(w); c.n = 3; d[1][0] + c.n",
    "with np.errstate(all='ignore'): a = np.eye(2) + np.sort([2, 1]); np.interp(1, *a)",
    "with doubled(1) as two, LOCK, torch.no_grad(): pass; two",
    "with torch.autocast('cpu', enabled=False): pass; torch.finfo(torch.float32).eps",
    "try: w.dict['m']\n except KeyError as error: n = len(error.args); n",
    "import colorsys; LOGGER.debug('off'); colorsys.rgb_to_hls(0, 0, 1)[1]",
    "isinstance(w.list, collections.abc.Sequence) + hasattr(w, 'python') + (w.numpy is None)",
    "; ".join(f"v{k} = w.n + {k}" for k in range(300)) + "; made = Counter(); made.count = v299; 1",
]


@pytest.mark.parametrize("code", PURE, ids=lambda code: code[:40])
def test_python_without_side_effects_fuses(code, monkeypatch):
    effect, w = statement(code), world()
    cell = Step(lambda s, x, h: h / 2 + x * float(effect(w)))
    layer = rondel.Recurrent(cell, strict=True)
    for _ in range(2):
        torch.testing.assert_close(layer(X, H)[1], loop(cell))
    monkeypatch.setattr(tracer, "record_tape", None)  # a later call takes no real step
    torch.testing.assert_close(layer(X, H)[1], loop(cell))


def test_a_side_effect_after_many_names():
    unread = "; ".join(f"w.n and w.a{k}" for k in range(300))
    effect, w = statement(f"{unread}; w.last = 1; 1"), world()
    reason = rondel.Recurrent(Step(lambda s, x, h: h + x * effect(w))).explain(X, H)
    assert "changes SimpleNamespace.last" in reason


def changing_its_state(s, x, state):
    state["line"].append(x @ s.w)
    state["h"] = (state["h"] + state["line"].pop(0)).tanh()
    return state


TORCH = {
    "new modules": lambda s, x, h: nn.Sequential(nn.Tanh(), nn.Softmax(1))(x @ s.w + h),
    "Variable": lambda s, x, h: (x @ s.w + h + torch.autograd.Variable(h.new_ones(3))).tanh(),
    "an operator": lambda s, x, h: torch.ops.aten.tanh(x @ s.w + h),
    "a distribution": lambda s, x, h: (
        torch.distributions.Normal(x @ s.w, 1 + h * h, validate_args=False).log_prob(h).tanh()
    ),
    "attention": lambda s, x, h: s.attend(*[(x + h)[:, None]] * 3)[0][:, 0].tanh(),
    "an old constructor": lambda s, x, h: (x @ s.w + h + torch.FloatTensor(3).fill_(1)).tanh(),
    "compared with None": lambda s, x, h: x if h == None else (x @ s.w + h).tanh(),  # noqa: E711
    "a Recurrent": lambda s, x, h: s.inner(torch.stack([x, -x]), h)[1],
    "every sequence by its index": lambda s, x, h: (x @ s.w + h[torch.arange(len(h))]).tanh(),
}


@pytest.mark.parametrize("name", TORCH)
def test_torchs_python_fuses(name):
    cell = Step(
        TORCH[name],
        **{"w": (3, 3), "attend": nn.MultiheadAttention(3, 1, batch_first=True).eval()},
        inner=rondel.Recurrent(rondel.cells.MGU(3, 3)),
    )
    layer = rondel.Recurrent(cell, strict=True)
    for _ in range(2):
        torch.testing.assert_close(layer(X, H)[1], loop(cell))


def test_a_stored_cell_needs_no_real_step_in_later_calls(monkeypatch):
    stored = as_program(storable_copy(rondel.cells.LIF(3, 3)), 3)
    layer = rondel.Recurrent(stored, strict=True)
    expected = layer(X)
    monkeypatch.setattr(tracer, "record_tape", None)
    torch.testing.assert_close(layer(X), expected)


def test_a_step_may_change_the_containers_of_its_state():
    cell = Step(changing_its_state, w=(3, 3))
    final = rondel.Recurrent(cell, strict=True)(X, {"h": H, "line": [H + 1, H - 1]})[1]
    torch.testing.assert_close(final, loop(cell, h={"h": H, "line": [H + 1, H - 1]}))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [1, 7])
def test_a_step_that_fills_a_cache_is_fused_from_the_second_on(reverse, steps):
    def step(s, x, h):
        if s.mask is None:
            s.mask = torch.ones_like(s.w).tril()
        return (s.linear(x) + h @ (s.w * s.mask)).tanh()

    cell = Step(step, w=(3, 3), mask=None, linear=nn.Linear(3, 3))
    parametrize.register_parametrization(cell.linear, "weight", nn.Tanh())
    layer = rondel.Recurrent(cell, strict=True, reverse=reverse)
    timing = {"lengths": [steps, 0, steps - 1, steps], "resets": torch.rand(steps, 4) < 0.5}
    timing["resets"][-1, 0] = True

    def cached(*arguments, **timing):
        cell.mask = None
        with parametrize.cached():
            return layer(*arguments, **timing)

    assert_equals_the_loop(cell, X[:steps], H, reverse=reverse, layer=cached, **timing)


@pytest.mark.filterwarnings("ignore::rondel.RondelWarning")
@pytest.mark.parametrize("size", [1, None])
def test_a_memoised_tensor_is_the_loops_own(size):
    def run(call):
        torch.manual_seed(0)
        noise = functools.lru_cache(size)(lambda n: torch.randn(3) * n)
        cell = Step(lambda s, x, h: h / 2 + noise(2) + x * noise(s.key), key=3)
        layer, finals = rondel.Recurrent(cell), []
        for cell.key in (3, 3, 4, 3):
            finals.append(call(layer))
        return finals, noise(3), torch.rand(1)

    torch.testing.assert_close(
        run(lambda layer: layer(X, H)[1]), run(lambda layer: loop(layer.cell))
    )


def test_a_trial_leaves_the_seed_alone_unless_it_draws(monkeypatch):
    """Putting it back would repeat the numbers that another thread has drawn meanwhile."""
    monkeypatch.setattr(torch, "set_rng_state", None)
    layer = rondel.Recurrent(Step(lambda s, x, h, c: x + h * float(c)), strict=True)
    torch.testing.assert_close(layer(X, H, H[0, 0])[1], loop(layer.cell, H[0, 0]))


def test_a_step_that_asks_whether_its_state_is_the_first():
    cell = Step(lambda s, x, h: x + (0 * h if h is s.first else h), first=H)
    with pytest.warns(match="whether an argument is another tensor"):
        torch.testing.assert_close(rondel.Recurrent(cell)(X, H)[1], X.sum(0))


def test_a_warning_does_not_stop_fusion():
    layer = rondel.Recurrent(Step(lambda s, x, h: F.softmax(x + h)), strict=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.testing.assert_close(layer(X, H)[1], loop(lambda x, h: (x + h).softmax(1)))
    assert "Implicit dimension" in str(caught[0].message)


def test_a_debugger_stays_attached_and_its_prompt_is_watched_too():
    log, lines = [], []
    layer = rondel.Recurrent(Step(lambda s, x, h: (log.append(1), h + x)[1]))

    def debugger(frame, event, argument):
        if frame.f_code is marker.__code__:
            lines.append(layer.explain(X, H))

    def marker():
        pass

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        layer.explain(X, H)
        marker()
    finally:
        sys.settrace(before)
    assert len(lines) == 1 and "changes a list" in lines[0] and not log and gc.isenabled()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_a_signals_handler_is_no_part_of_the_step():
    handled = []

    def step(s, x, h):
        while not handled:
            pass
        return h + x

    before = signal.signal(signal.SIGVTALRM, lambda *_: handled.append(1))
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        assert rondel.Recurrent(Step(step)).explain(X, H).startswith("cpu")
    finally:
        signal.signal(signal.SIGVTALRM, before)

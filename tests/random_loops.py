"""Seeded random loops, with control flow and side effects, against the same loops in Python.

A piece is what comes before the loop, a bar, and its lines in the step. Those change `u`, the
step's value. `$` makes a name the piece's own, `;;` starts a line, and K is some step.
"""

import random
import re

from for_loops import Program

from rondel.loops import loop

HEADERS = [
    "|for t in steps(range(T)):;; u = x[t]",
    "|for t in steps(range(1, T + 1)):;; u = x[t - 1]",
    "t = u = 0|for t in steps(range(T)):;; u = xs[t]",
    "|for t in steps(reversed(range(T))):;; u = x[t]",
    "|for t in steps(range(T - 1, -1, -1)):;; u = x[t]",
    "|for t, u in steps(enumerate(x[:T])):",
    "|for t, u in steps(enumerate(x[:T].unbind(0), 1)):",
    "|for t, u in steps(zip(range(T), xs)):",
    "|for t, (u, v) in steps(enumerate(zip(x[:T], reversed(xs)))):;; u = u - v / 2",
    "|for t, u in steps(reversed(list(enumerate(xs[:T])))):",
    "t = -1|for u in steps(x[:T]):;; t += 1",
    "t = -1|for u in steps(x[:T].unbind()):;; t = t + 1",
]
INPUTS = [
    "a$ = x.movedim(0, -1)|u = u + a$[..., t]",
    "a$ = x.transpose(0, 1).contiguous()|u = u * a$[:, t].tanh()",
    "a$ = x.transpose(0, 1)|u = u + a$[:, t : t + 1].squeeze(1)",
    "|u = u + x[t : t + 3].mean(0)",
    "|u = u - x[t + 1] / 2",
    "|u = u + x[-t - 1]",
    "|u = u + x[t - 5]",
    "|u = u + x[T - t]",
    "|u = u + x[t // 2] * x[t % 3].tanh()",
    "|u = u + x.select(0, t)",
    "|u = u + x[t, ..., :1]",
    "|u = u + x[0]",
    "a$ = [e * 2 for e in x]|u = u + a$[t]",
    "a$ = [k / 50 for k in range(T + 3)]|u = u * a$[t]",
    "|u = u + t * 0.01",
    "|u = u * math.cos(t * 0.1)",
    "|u = u * 0.9**t",
    "|u = u / (t + 1)",
    "n$ = 0.0|n$ += 0.01;;u = u + n$",
    "n$ = 1.0|u = u * n$;;n$ = n$ * 0.95",
    "a$ = torch.randint(T, (*S[:-1], 1))|u = u * (t < a$)",
    "a$ = torch.randint(T, (*S[:-1], 1))|u = torch.where(a$ > t, u, b)",
    "|u = u * b",
    "|u = (u @ w).sin()",
    "|u = m.linear(u)",
    "|for layer in m.layers:;; u = layer(u).tanh()",
    "|for k in range(2):;; u = u + (u @ w).tanh() / (k + 2)",
]
STATES = [
    "s$ = h|s$ = u = (u + s$ @ w).tanh()",
    "s$ = torch.zeros(S)|s$ = s$ * b + u;;u = s$.tanh()",
    "s$ = None|s$ = u if s$ is None else (s$ / 2 + u).tanh();;u = u + s$",
    "s$ = 0|s$ = s$ / 2 + u;;u = s$.sin()",
    "s$ = b|s$ = (s$ / 2 + u).tanh();;u = u * s$",
    "s$ = h, h|s$ = (s$[1] * b + u).tanh(), s$[0] / 2;;u = s$[0]",
    "s$ = Pair(h, b)|s$ = Pair((s$.c + u).tanh(), (s$.h + s$.c) / 4);;u = s$.h",
    "s$ = [h, h]|for k in range(2):;; s$[k] = u = (u + s$[k] * b).tanh()",
    "s$ = [h, h]|s$ = [(u + e / 2).tanh() for e in s$];;u = s$[0] * s$[1]",
    "s$ = {'h': h}|s$['h'] = u = (u + s$['h'] * b).tanh()",
    "s$ = {'h': h}|s$ = {'h': (u + s$['h'] * b).tanh()};;u = s$['h']",
    "s$ = Box(h)|s$.h = u = (u + s$.h * b).tanh();;s$.n += 1",
    "s$ = Box(h)|s$ = Box((u + s$.h * b).tanh(), s$.n + 2);;u = s$.h",
    "m.s$ = h|m.s$ = u = (u + m.s$ * b).tanh()",
    "m.kept = h|m.kept = u = (u + m.kept * b).tanh()",
    "G = h|G = u = (u + G * b).tanh()",
    "s$ = h;;def f$(v):;; nonlocal s$;; s$ = (v + s$ * b).tanh();; return s$|u = f$(u)",
    "p$ = q$ = r$ = h|p$, q$, r$ = (u + r$ / 2).tanh(), p$, q$;;u = p$",
    "p$ = q$ = r$ = h|p$, q$, r$ = u, p$, q$",
    "p$ = h|u, p$ = u - p$ / 2, u",
    "s$ = deque([h, h], 2)|s$.append((u + s$[0] / 2).tanh());;u = s$[-1]",
    "s$ = [h, h]|s$.append((u + s$.pop(0) / 2).tanh());;u = s$[-1]",
    "s$ = [h]|s$.append((u + s$[-1] * b).tanh());;u = s$[-1]",
    "s$ = h|s$ = u = (u + s$ * b + h).tanh()",
    "s$ = h|s$ = u = (u + s$.detach() / 2).tanh()",
    "s$ = h|s$ = u = m.gru(u, s$)",
    "s$ = None|s$ = m.cell(u, s$);;u = s$[0]",
    "s$ = None|u, s$ = m.lstm(u[None], s$);;u = u[0]",
    "s$ = h.clone()|s$ *= 0.5;;s$ += u;;u = s$.tanh()",
    "s$ = torch.zeros(S)|v$ = s$ / 2;;s$.copy_(u + v$);;u = u + v$",
    "s$ = torch.zeros(T + 2, *S)|s$[t + 1] = u + s$[t] / 2",
]
OUTPUTS = [
    "y$ = []|y$.append(u)",
    "y$ = []|y$ += [u * 2]",
    "y$ = []|y$.insert(0, u)",
    "y$ = []|y$.append((t, u.sum(-1), {'u': u}))",
    "y$ = []|y$.extend([u, -u])",
    "y$ = {'u': []}|y$['u'].append(u.unsqueeze(1))",
    "y$ = [None] * (T + 1)|y$[t] = u",
    "y$ = torch.zeros(T + 1, *S)|y$[t] = u",
    "y$ = torch.zeros(S[0], T + 1, *S[1:])|y$[:, t] = u",
    "y$ = torch.zeros(*S, T + 1)|y$[..., t : t + 1] = u[..., None]",
    "y$ = torch.ones(T + 1, *S)|y$[t] += u",
    "y$ = 0|y$ = y$ + u.square().mean()",
    "y$ = torch.zeros(S)|y$ += u",
    "y$ = 0|y$ += 1",
    "y$ = []|y$.append(t * 0.5)",
    "|y$ = u * 2",
]
OTHERS = [
    "|if t == 0:;; u = u * 2",
    "|if t == K:;; u = u + 1",
    "|if t > K:;; u = -u",
    "|if t % K == 0:;; u = u.detach()",
    "|if t in (3, K):;; y$ = u",
    "y$ = h|if t == K:;; y$ = u;;u = u + y$ / 2",
    "y$ = []|if t >= K:;; y$.append(u)",
    "|if t == K:;; break",
    "|if t == K:;; continue",
    "|if t % 2:;; continue",
    "|if u.sum() > 3:;; u = u / 2",
    "|if u.abs().max() > 2.5:;; break",
    "|assert u.abs().max() < 100",
    "y$ = []|y$.append(u.sum().item())",
    "r$ = random.Random(K)|u = u * r$.random()",
    "r$ = random.Random(K)|if t > K and r$.random() < 0.5:;; u = -u",
    "|u = u + torch.randn(S) / 4",
    "|u = F.dropout(u, 0.25)",
    "|y$ = torch.rand(2)",
    "|if torch.rand(()) < 0.1:;; u = -u",
    "n$ = 0|n$ += 1;;if n$ == K:;; n$, u = 0, u * 0",
    "n$ = Namespace(k=0)|n$.k += t;;u = u + n$.k / 1000",
    "n$ = {}|n$[t] = u",
    "n$ = {'k': 0}|n$['k'] = n$.get('k') + 1",
    "n$ = set()|n$.add(t % K)",
    "n$ = True|n$ = not n$;;u = u if n$ else -u",
    "p$, q$ = 0, 1|p$, q$ = q$, (p$ + q$) % 7;;u = u + p$ / 7",
    "y$ = []|y$.append(f'step {t}')",
    "y$ = []|y$.append(u);;u = u / len(y$)",
    "y$ = []|y$.append(u);;u = torch.stack(y$[-3:]).mean(0)",
    "y$ = deque(maxlen=K)|y$.append(u);;y$.append(-u)",
    "y$ = ()|y$ += (u,)",
    "y$ = [];;g$ = logging.Logger('');;g$.addFilter(lambda r: y$.append(r.args))|g$.info('', t)",
    "y$ = [];;m.linear.register_forward_hook(lambda *e: y$.append(e[2]))|u = m.linear(u)",
    "y$ = []|if u.requires_grad:;; (u := u * 1).register_hook(lambda g: g / 2)",
    "|if t == K:;; raise KeyError(t)",
    "|n$ = 1 / (t - K)",
    "|try:;; u = u / (1 + abs(1 / (t - K)));;except ZeroDivisionError:;; u = -u",
    "a$ = xs[:K]|try:;; u = u + a$[t];;except IndexError:;; pass",
    "|u = u + x[t + K]",
    "|u = u + x[: t + 1].mean(0)",
    "|u = u * max(0, 1 - t / K)",
    "|u = (u, -u, b)[t % 3] + u / 2",
    "a$ = [h, h * 2, h * 3]|u = u + a$[t % 3]",
    "a$ = [None if k == K else 0.5 for k in range(T + 1)]|if a$[t] is None:;; u = -u",
    "a$ = [k == K for k in range(T + 1)]|if a$[t]:;; u = -u",
    "p$, q$ = h, -h|p$, q$ = q$, p$;;u = u + p$",
    "s$ = h.clone();;y$ = []|s$ += u;;y$.append(s$)",
    "s$ = torch.zeros(S);;v$ = s$[..., :1]|s$ += u / 9;;u = u + v$.tanh()",
    "s$ = torch.zeros(T + 3, *S)|s$[t] = u;;u = u + s$[K % T] / 2",
    "s$ = torch.zeros(T + 3, *S)|u = u + s$[t - 2] / 2;;s$[t] = u",
    "s$ = [h] * (T + 2)|s$[t + 1] = u + s$[t] / 2",
    "s$ = torch.zeros(T + 1, *S);;p$ = h|s$[t] = u + p$ / 2;;p$ = s$[t]",
    "s$ = torch.zeros(T + 1, *S);;y$ = []|s$[t] = u;;y$.append(s$[t])",
    "s$ = x.clone()|s$[t] = u = (u + s$[t] + s$[t - 1]) / 3",
    "s$ = x.clone()|s$[t].mul_(0.5);;u = u + s$[t + 1]",
    "s$ = torch.zeros(T + 1, 2, *S)|s$[t, 0] = u;;s$[t, 1] = -u",
    "s$ = torch.zeros(2, *S)|s$[t % 2] = u;;u = u + s$[1 - t % 2] / 2",
    "s$ = torch.zeros(2, *S)|s$[1] = s$[0];;s$[0] = u;;u = u + s$[1] / 2",
    "s$ = torch.zeros(S)|s$ += u / 9;;if t % K == 0:;; s$.zero_();;u = u + s$",
    "s$ = torch.zeros(S);;p$ = h|u = u + p$ / 9;;p$ = s$;;s$ += u / 9",
    "s$ = torch.zeros(S)|s$ *= 0.5;;s$ = s$ + u;;u = u + s$ / 2",
    "s$ = torch.zeros(S)|with torch.no_grad():;; s$.lerp_(u, 0.1);;u = u - s$",
    "s$ = torch.zeros((), dtype=torch.long)|s$ += 1;;u = u / s$",
    "s$ = torch.zeros(S).bool()|s$ = s$ ^ (u > 0);;u = u * s$",
    "p$ = q$ = (h, b)|p$, q$ = (u, -u), p$",
    "p$ = q$ = r$ = 0|p$, q$, r$ = t, p$, q$",
    "p$ = q$ = h|p$, q$ = (u + q$ / 2).tanh(), p$;;if t == K:;; q$ = p$",
    "p$ = q$ = h|u = u + p$ * q$ / 4;;p$ = q$ = u.tanh()",
    "p$ = -h|u, p$ = u + p$ / 2, h",
    "s$ = [h];;v$ = s$|s$[0] = (u + v$[0] / 2).tanh();;u = v$[0]",
    "y$ = [h]|y$.append((u + y$[t - 1] / 2).tanh())",
    "y$ = [h, h]|y$.insert(0, (u + y$[1] / 2).tanh())",
    "y$ = [];;s$ = Box(h)|y$.append(s$);;s$ = Box(s$.h / 2 + u, t)",
    "y$ = [];;s$ = Box(h)|y$.append(s$);;s$.h = u",
    "y$ = []|y$.append([]);;y$[-1].append(u)",
    "y$ = []|y$.append(torch.ones(2));;y$.append(h)",
    "y$ = []|y$.append(u);;if t % K == 0:;; y$ = [sum(y$) / 9]",
    "|v$ = u;;del v$",
    "|u = u + sum(x[t + k] * t for k in range(2)) / 99",
    "|u = u + torch.tensor([t, 1.0]).mean() / 9",
    "|u = u.double().sin().float()",
    "|u = u + x[torch.tensor(t)]",
    "m.n$ = nn.InstanceNorm1d(2, track_running_stats=True)|v$ = m.n$(u.flatten().expand(2, -1))",
    "m.n$ = 0|m.n$ += 1;;u = u * np.cos(m.n$)",
    "|u = u - u.mean()",
    "|with torch.no_grad():;; v$ = u * 2;;u = u + v$ / 4",
    "|for k in steps(range(13)):;; u = u * b + 0.1",
]
SHAPES = [(3, 5), (1, 4), (4,), (4, 4), (2, 3, 4), (2, 1), (16, 2)]


def random_loop(rng):
    """Returns its source, and whether it has only pieces that can be fused."""
    is_fusable = rng.random() < 0.45
    counts = {0: (INPUTS, 0, 2), 1: (STATES, 0, 2), 2: (OTHERS, *[(1, 2), (0, 0)][is_fusable])}
    pieces = [x for kind, *n in counts.values() for x in rng.choices(kind, k=rng.randint(*n))]
    pieces += rng.choices(OUTPUTS, k=rng.randint(0, 1))
    rng.shuffle(pieces)
    first, header = rng.choice(HEADERS).split("|")
    before, step = ["global G;;G = None", first], [" u = u / 2"] * (len(pieces) < 3)
    for number, piece in enumerate([*pieces, rng.choice(OUTPUTS[:13])]):
        piece = re.sub(r"\bK\b", str(rng.choice([1, 2, 5, 14, 17, 25])), piece)
        own, lines = piece.replace("$", str(number)).split("|")
        before.append(own)
        step += [f" {line}" for line in lines.split(";;")]
    ending = ["else:", " ended = t"] * (rng.random() < 0.2)
    return "\n".join([*before, header, *step, *ending]).replace(";;", "\n"), is_fusable


def check_random_loop(seed, monkeypatch):
    monkeypatch.setattr(loop, "_CALLS_THAT_PAY", {False: 0, True: 0})
    rng = random.Random(f"{seed} loops")
    source, is_fusable = random_loop(rng)
    program, shape, grad = Program(source), rng.choice(SHAPES), rng.random() < 0.7
    shape = shape[-2:] if re.search("m.(gru|cell|lstm)", source) else shape
    trained = rng.choice(["xwbhm", "wbm", "h", "b", "x"])
    print(source, shape, trained, grad, sep="\n")
    for steps in rng.sample([16, 19, 24, 33], 2):
        fused, texts = program.check(steps, shape, trained, grad)
        assert fused or not is_fusable, texts

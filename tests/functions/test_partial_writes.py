"""Slang loses a write to a part of a variable in both kinds of derivative, unless we step in."""

import pytest
import torch
from support import assert_same, outcome

import slang_inductor as si
from slang_inductor.functions import updates

SOURCE = """
struct Pair : IDifferentiable { float a; float b; };
[Differentiable] Pair added(Pair x, Pair y) { return { x.a + y.a, x.b }; }
[Differentiable] void triple(inout float x) { x *= 3; }

[Differentiable] float2 branch(float2 u)
{
    float2 t = u * u, w = u;
    if (u.y > 0) { t = sin(u); w.x = 3 * u.x; }
    return t * w.x;
}
[Differentiable] float2 passed(float2 u)
{
    float2 t = u;
    triple(u.x);
    for (int i = 0; i < 2; i++) { u[0] += sin(u.x); t += u.x; }
    return t;
}
[Differentiable] float2 fields(float2 u)
{
    Pair t = { u.x, u.y };
    Pair w = t;
    w.a = 3 * w.a;
    for (int i = 0; i < 2; i++) { w.a += sin(w.a); t = added(t, w); }
    return float2(t.a, t.b);
}
[Differentiable] float2 everything(float2 u) { return branch(u) + passed(u) + fields(u); }
"""


def everything(u):
    x, y = u[:, :1], u[:, 1:]
    once = 3 * x + (3 * x).sin()
    total = 2 * once + once.sin()
    branch = torch.where(y > 0, u.sin() * 3 * x, u * u * x)
    return branch + (u + total) + torch.cat([x + total, y], 1)


def test_both_derivatives_are_right(target, caplog):
    module, u = target.load(SOURCE), torch.randn(32, 2, requires_grad=True)
    with target.launching():
        actual = outcome(module.everything, target.copy([u]))
        points = (u.detach().to(target.device),)
        slopes = torch.func.jvp(module.everything, points, points)
    assert_same(actual, outcome(everything, target.copy([u])))
    assert_same(slopes, torch.func.jvp(everything, points, points))
    assert "forward mode" not in caplog.text


def test_one_that_is_not_steered_around_is_refused(cpu, monkeypatch):
    monkeypatch.setattr(updates, "settled", lambda text, writers: text)
    result = cpu.load(f"{SOURCE}// As written").branch(torch.rand(32, 2, requires_grad=True))
    with pytest.raises(si.SlangError, match="derivatives of branch are wrong"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "if (c) v.x = 1; else v.y++;",
            "if (c) { v.x = 1; settle_(v); } else { v.y++; settle_(v); }",
        ),
        ("if (c) { float s = h(v.x); }", "if (c) { float s = h(v.x); settle_(v); }"),
        ("while (c) a[0] = 1;", "while (c) { a[0] = 1; settleVector_(a); }"),
        ("if (c) v.x = c ? 1 : h(v.y);", "if (c) { v.x = c ? 1 : h(v.y); settle_(v); }"),
        ("switch (1) { case 1: v.x = 1; }", "switch (1) { case 1: v.x = 1; settle_(v); }"),
        ("if (h(v.x)) return h(v.y);", None),
        ("if (c) { view[0] = sin(v.x); fixed.x = 1; outer.x = 1; float b[2] = {}; }", None),
    ],
)
def test_what_is_rewritten(body, expected):
    head = "f(bool c, vector<float, 2> v, float a[2], DiffTensorView view, no_diff float2 fixed)"
    assert updates.settled(f"{head} {{ {body} }}", {"h"}) == f"{head} {{ {expected or body} }}"
